"""What a release has stored opens whole in every later one. `samples` has written the fixtures."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import rollout
from rollout import Replay
from rollout._data.batch import Batch, Infos
from rollout.dataset import StandIn, Writer, manifest
from tests.formats import samples
from tests.support.replay import ListReplay, assert_agree
from tests.support.rollouts import assert_same

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.2.0"
COLUMNS = (
    "obs action reward next_obs terminated truncated env_id agent t life step next_row extras "
    "infos global_state next_global_state bootstrap_rows"
)
EPISODES = "env_id agent life returns lengths terminated scores row"


def stored(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def by_role(data):
    return data if isinstance(data, dict) else {None: data}


def contents(data):
    """All that two runs with one seed have in common."""
    return {
        role: {name: getattr(each, name) for name in COLUMNS.split()}
        | {f"episodes.{name}": getattr(each.episodes, name) for name in EPISODES.split()}
        for role, each in by_role(data).items()
    }


def test_pickled_rollouts():
    found, expected = stored("rollouts"), samples.rollouts()
    assert_same(list(map(contents, found)), list(map(contents, expected)))
    data = found[1]["first"]
    assert data.episodes.returns.tolist() == [[15, 2.5]] * 2
    assert_same(data.episodes.infos[0], samples.VALUES)
    assert_same(data.bootstrap.state, expected[1]["first"].bootstrap.state)


def test_a_dataset_of_version_2():
    dataset = rollout.load(FOLDER / "dataset")
    assert (manifest.version(FOLDER / "dataset"), dataset.verify()) == (2, [])
    assert (dataset.roles, dataset.configs) == (["first", "second"], [samples.CONFIG] * 2)
    assert [dataset.observation_space, dataset.action_space] == samples.SPACES
    assert dataset.state_space == samples.STATE_SPACE
    *calls, last = dataset
    assert_same(calls, stored("rollouts"))
    assert [len(life) for life in dataset.episodes("second")] == [2] * 4

    assert last["first"].extras["p"].left.tolist() == [0, 0, 1, 1, 2, 2]
    info = last["first"].episodes.infos[0]
    assert info["pair"]._asdict() == {"left": 1, "right": "a"}
    assert info["ring"].size == 1 and info["ring"].next is info["ring"]
    assert info["other"] == StandIn("builtins.ellipsis", "Ellipsis")


def test_that_dataset_can_be_resumed(tmp_path):
    copy, data = shutil.copytree(FOLDER / "dataset", tmp_path / "copy"), stored("rollouts")[1]
    with Writer(copy, samples.CONFIG, resume=True) as writer:
        writer.write(data, *samples.SPACES, samples.STATE_SPACE)
    *old, _, new = rollout.load(copy)
    assert writer.run_number == 2
    assert_same([*old, new], [*stored("rollouts"), data])


@pytest.mark.parametrize("source", ["file", "state"])
@pytest.mark.parametrize("role", samples.FRAME_STACKS)
def test_a_replay_buffer_has_its_rows_and_its_next_sample(role, source):
    saved = stored(f"replay-{role}")
    if source == "file":
        replay = Replay.load(FOLDER / f"replay-{role}.npz", allow_pickle=role == "second")
    else:
        replay = Replay(5, n_step=2, gamma=0.5, frame_stack=samples.FRAME_STACKS[role])
        replay.load_state_dict(saved["state"])
    assert_same(tuple(replay.sample(9)), saved["sample"])
    oracle = ListReplay(5, 2, 0.5)
    *added, later = (data[role] for data in stored("rollouts")[:3])
    for data in added:
        oracle.add(data)
    assert_agree(replay, oracle)
    replay.add(later[:2])
    oracle.add(later[:2])
    assert_agree(replay, oracle)


def assert_has_the_statistics(normalizer):
    normalized = normalizer(samples.statistics())
    np.testing.assert_allclose(normalized["a.b"], [[-1, -1], [1, 1]], 1e-3)
    np.testing.assert_allclose(normalized["c"][0], [-1, 1], 1e-3)


def test_a_normalizer():
    normalizer = rollout.Normalizer(samples.NESTED)
    normalizer.load_state_dict(state := json.loads((FOLDER / "normalizer.json").read_text()))
    assert_has_the_statistics(normalizer)
    assert normalizer.state_dict() == state


@pytest.mark.late
def test_a_torch_normalizer():
    import torch

    from rollout.torch import Normalizer

    for normalizer in Normalizer(samples.NESTED), rollout.Normalizer(samples.NESTED):
        normalizer.load_state_dict(torch.load(FOLDER / "normalizer.pt"))
        assert_has_the_statistics(normalizer)


def test_a_reward_scaler_goes_on_with_the_lives_under_way():
    resumed, whole = rollout.RewardScaler(), rollout.RewardScaler()
    resumed.load_state_dict(json.loads((FOLDER / "reward-scaler.json").read_text()))
    _, before, after, _ = (data["first"] for data in stored("rollouts"))
    whole.update(before)
    for scaler in resumed, whole:
        scaler.update(after)
    np.testing.assert_allclose(resumed(after), whole(after))


@pytest.mark.late
def test_an_exported_policy():
    import rollout.onnx

    policy = rollout.onnx.Policy(FOLDER / "policy.onnx", seed=0)
    policy.check_spaces(samples.NESTED)
    infos = Infos.of([{"mask": np.float32([0, 1])}, {"mask": np.float32([1, 0])}])
    state = np.ones((2, 2), np.float32)
    act = policy(Batch.of(env_id=np.arange(2), obs=samples.statistics(), infos=infos, state=state))
    assert act.action.tolist() == [1, 0]
    np.testing.assert_allclose(act.extras["seen"], [[-2, -2], [2, 2]], 1e-3)
    np.testing.assert_allclose(act.state, act.extras["seen"] + 1)
    assert policy.get_weights()["scale"] == 2


def opened(kind, seed):
    return samples.actors(seed) if kind == "actors" else samples.collector(kind, seed)


def saved_run(kind):
    return stored(kind if kind == "actors" else f"collector-{kind}")


@pytest.mark.parametrize("kind", ["single", "actors"])
@pytest.mark.parametrize("teaches_again", [False, True])
def test_a_run_s_state(kind, teaches_again):
    saved = saved_run(kind)
    with opened(kind, seed=1) as collector:
        pool = getattr(collector, "pool", collector)
        if teaches_again:
            samples.teach(pool)
        collector.load_state_dict(saved["state"])
        state, data = collector.state_dict(), collector.collect(steps=1)
        assert getattr(collector, "version", 1) == 1
    assert data.obs.tolist() == [[0, 3, 0], [0, 3, 7]]
    assert not set(data.life) & set(saved["before"].life)
    assert state["counters"]["rows"] >= saved["state"]["counters"]["rows"] > 0


@pytest.mark.parametrize("kind", [*samples.KINDS, "actors"])
def test_episodes_under_way_go_on(kind):
    saved = saved_run(kind)
    with opened(kind, seed=1) as collector:
        collector.load_state_dict(saved["with envs"])
        after = collector.collect(steps=2)
    found = by_role(rollout.concat([saved["before"], after]))
    with opened(kind, seed=0) as collector:
        if kind in ("single", "actors"):
            samples.teach(getattr(collector, "pool", collector))
            collector.policy = collector.policy
        expected = collector.collect(steps=5)
    assert all(len(data.episodes) >= 2 for data in found.values())
    assert_same(contents(found), contents(expected))
