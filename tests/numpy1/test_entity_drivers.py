import os
import runpy
import signal
from collections import Counter
from functools import partial

import numpy as np
import pytest
from entity_gym.env import EnvList, SelectEntityAction
from entity_gym.examples import MineSweeper, MultiSnake
from hypothesis import given, settings
from hypothesis import strategies as st

import rollout
from rollout import Ragged
from rollout._codec import codecs
from rollout._tree import take
from rollout.drivers.entity_gym import is_entity_space, random_actions, seeded_host
from tests import ROOT
from tests.numpy1.entity_envs import (
    EXAMPLES,
    Mortal,
    Named,
    Scripted,
    Serial,
    buffers,
    env_list,
    observation_with,
    plain,
    plain_rows,
    policy_for,
    replayables,
    rust_snakes,
)


def scripted(*script, **settings):
    return rollout.Pool(partial(Scripted, *script), 1, num_workers=0, **settings)


def answer(move=(0, 2), aim=(0,), call=1):
    ragged = {"move": move, "aim": aim}
    ragged = {k: Ragged.from_lengths(np.array(v, int), [len(v)]) for k, v in ragged.items()}
    return ragged | {"call": np.array([call])}


def assert_replays(data, serials):
    for row in range(len(data)):
        found = (
            plain(take(data.obs, row)),
            data.reward[row],
            data.terminated[row],
            plain(take(data.next_obs, row)),
        )
        assert found == serials[data.env_id[row]].step(take(data.action, [row]))
    assert not data.truncated.any()


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_match_a_serial_run(name):
    factories = replayables(EXAMPLES[name], 3)
    serials = [Serial(Named(*factory.args)) for factory in factories]
    with rollout.Pool(factories, num_workers=2) as pool:
        assert is_entity_space(pool.observation_space)
        policy, expected = policy_for(pool), {}
        for turn in range(41):
            batch = pool.recv(wait_all=turn == 40)
            ends = batch.outcomes
            for row, env in enumerate(ends.env_id):
                found = ends.reward[row], ends.terminated[row], plain(take(ends.next_obs, row))
                assert found == expected.pop(env)
            if turn == 40:
                break
            actions = policy(batch)
            pool.send(actions)
            for row, env in enumerate(batch.env_id):
                before, *outcome = serials[env].step(take(actions, [row]))
                assert plain(take(batch.obs, row)) == before
                expected[env] = tuple(outcome)
        assert not expected
        collector = rollout.Collector(pool, policy)
        data = rollout.concat([collector.collect(steps=25), collector.collect(total=40)])
    assert len(data) >= 115
    assert_replays(data, serials)


def test_rows_need_no_pickle(monkeypatch):
    with rollout.Pool(replayables(MineSweeper, 2), num_workers=0) as pool:
        policy = policy_for(pool)
        batch = pool.recv(wait_all=True)
        monkeypatch.setattr(codecs, "encode", None)
        for _ in range(30):
            pool.send(policy(batch))
            batch = pool.recv(wait_all=True)
            assert batch.metrics["history"].count == 2
        monkeypatch.undo()


def test_indices_count_entities_without_ids_or_features():
    masks = {"actor_ids": ["b", "a"], "actee_types": ["Flag", "Unit"], "mask": np.eye(2, 3) > 0}
    with scripted(
        observation_with(aim=masks, call=[False, True], visible={"Wall": [1, 0, 1]})
    ) as pool:
        batch = pool.recv()
        assert batch.obs["entities"]["Flag"].values.shape == (1, 0)
        assert plain(take(batch.obs, 0)) == {
            "global": [],
            "entities": {"Wall": [[7], [8], [9]], "Unit": [[1, 2], [3, 4]], "Flag": [[]]},
            "visible": {"Wall": [True, False, True], "Unit": [True, True], "Flag": [True]},
            "actions": {
                "move": {"actors": [3, 4], "actees": [], "mask": [[True] * 3] * 2},
                "aim": {"actors": [4, 3], "actees": [5, 3, 4], "mask": [1, 0, 0, 0, 1, 0]},
                "call": {"actors": [6], "actees": [], "mask": [[False, True]]},
            },
        }
        pool.send(answer(aim=(0, 1)))
        ((got,),) = pool.get_attr("received")
    assert (got["move"].actors, got["move"].labels) == (["a", "b"], ["left", "right"])
    assert got["aim"] == SelectEntityAction(["b", "a"], ["flag", "a"])
    assert (got["call"].index, got["call"].label) == (1, "raise")


def test_by_default_every_entity_with_an_id_takes_part_in_declared_order():
    with scripted(observation_with(aim={"mask": None})) as pool:
        offer = plain(take(pool.recv().obs["actions"]["aim"], 0))
        assert offer["actors"] == offer["actees"] == [3, 4, 5]
        pool.send(answer(aim=(2, 1, 0)))
        ((got,),) = pool.get_attr("received")
    assert got["aim"] == SelectEntityAction(["a", "b", "flag"], ["flag", "b", "a"])


def test_an_action_that_is_not_offered_has_no_actors_and_is_not_passed_on():
    with scripted(observation_with(actions={})) as pool:
        batch = pool.recv()
        assert not any(len(offer["actors"].values) for offer in batch.obs["actions"].values())
        pool.send(policy_for(pool)(batch))
        assert pool.get_attr("received") == [[{}]]


def test_masked_and_unmasked_envs_share_a_batch():
    mask = [[True, False, False], [False, True, False]]
    masked = observation_with(
        move={"actor_types": ["Unit"], "mask": mask}, visible={"Unit": [False, True]}
    )
    with rollout.Pool(
        [partial(Scripted, s) for s in (observation_with(), masked, observation_with())]
    ) as pool:
        obs = pool.recv(wait_all=True).obs
    free = [[True] * 3] * 2
    assert [rows.tolist() for rows in obs["actions"]["move"]["mask"]] == [free, mask, free]
    assert [rows.tolist() for rows in obs["visible"]["Unit"]] == [[1, 1], [0, 1], [1, 1]]


def test_an_env_that_is_done_at_once_is_reset_again_and_keeps_its_metrics():
    script = [observation_with(done=True, metrics={"score": score}) for score in (5, 1)]
    with scripted(*script, observation_with(metrics={"score": 3, "other": 2})) as pool:
        assert pool.recv().metrics == {"score": (3, 9, 1, 5), "other": (1, 2, 2, 2)}


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (observation_with(done=True), "done after 100 resets"),
        (observation_with(features={"Ghost": [[1]]}), "entity types among .* found 'Ghost'"),
        (
            observation_with(features={"Unit": [(1, 2), (3,)]}),
            r"entities\['Unit'\]: expected 2 numbers",
        ),
        (observation_with(features={"Unit": [(1, 2), (3, None)]}), "expected 2 numbers"),
        (observation_with(features={"Unit": np.zeros((2, 3))}), r"\['Unit'\].*shape \(2, 2\)"),
        (
            observation_with(move={"actor_types": ["Ghost"]}),
            r"\['move'\]: expected entity types among",
        ),
        (observation_with(ids={"Unit": ["a"]}), "an id for each of 2 entities, found 1"),
        (observation_with(visible={"Unit": [True]}), r"visibility of shape \(2,\), found \(1,\)"),
        (
            observation_with(move={"actor_ids": ["c"]}),
            r"actions\['move'\].* the id 'c', found none",
        ),
        (observation_with(ids={"Unit": ["a", "b"], "Flag": ["b"]}), "the id 'b', found several"),
        (observation_with(move={"actor_types": ["Wall"]}), "ids for the entities of type 'Wall'"),
        (
            observation_with(move={"actor_types": ["Unit"], "mask": np.ones((3, 2))}),
            r"mask of shape \(2, 3\)",
        ),
    ],
)
def test_a_bad_observation_is_named(observation, message):
    with pytest.raises(rollout.EnvError, match=message), scripted(observation) as pool:
        pool.recv()


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (answer(move=(0, 3)), ValueError, "from 0 to 2, found 3"),
        (answer(aim=(-1,)), ValueError, "found -1"),
        (answer(move=(0,)), rollout.EnvError, "each of 2 actors, found 1"),
        (answer(aim=(2,)), rollout.EnvError, "an index into 2 actees, found 2"),
    ],
)
def test_a_bad_action_never_reaches_the_env(action, error, message):
    with scripted(observation_with()) as pool, pytest.raises(error, match=message):
        pool.recv()
        pool.send(action)
        pool.recv()


def test_seeds_repeat_between_runs_and_not_between_workers():
    def food(seed):
        with rollout.Pool(MultiSnake, 4, num_workers=2, seed=seed) as pool:
            return [rows.tobytes() for rows in pool.recv(wait_all=True).obs["entities"]["Food"]]

    first = food(0)
    assert first == food(0)
    assert len(set(first)) == 4


@settings(max_examples=40)
@given(st.lists(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), max_size=3), max_size=4))
def test_random_actions_draw_each_allowed_choice_equally_often(masks):
    flags = np.array([actor for row in masks for actor in row], bool).reshape(-1, 3)
    lengths = np.array([len(row) for row in masks], int)
    actors = Ragged.from_lengths(np.zeros(len(flags), int), lengths)
    actees = Ragged.from_lengths(np.zeros(3 * len(masks), int), [3] * len(masks))
    offers = {
        "move": {"actors": actors, "mask": Ragged(flags, actors.offsets)},
        "aim": {
            "actors": actors,
            "actees": actees,
            "mask": Ragged(flags.ravel(), 3 * actors.offsets),
        },
    }
    drawn, asked = {name: [] for name in offers}, []

    def uniform(fraction, rows, draws):
        asked.extend(zip([fraction] * len(rows), rows, draws, strict=True))
        return np.full(len(rows), fraction)

    for fraction in (np.arange(6) + 0.5) / 6:
        actions = random_actions({"actions": offers}, offers, partial(uniform, fraction))
        for name, choices in actions.items():
            assert choices.lengths.tolist() == lengths.tolist()
            drawn[name].append(choices.values)
    assert len(set(asked)) == len(asked)
    for name in offers:
        for allowed, choices in zip(flags, np.transpose(drawn[name]), strict=True):
            options = np.flatnonzero(allowed).tolist() or [0, 1, 2]
            assert Counter(choices.tolist()) == dict.fromkeys(options, 6 // len(options))


HOSTS = {
    name: partial(env_list, EXAMPLES[name])
    for name in ("MultiSnake", "MineSweeper-cannon", "NotHotdog", "RockPaperScissors", "Xor")
}
HOSTS["rust"] = rust_snakes


@pytest.mark.parametrize("name", HOSTS)
def test_a_hosted_vec_env_matches_a_serial_run(name):
    shares = [(3, 0), (2, 3)]
    factories = [partial(HOSTS[name], *share) for share in shares]
    with rollout.Pool(factories, num_workers=2 if name in ("rust", "MultiSnake") else 0) as pool:
        data = rollout.Collector(pool, policy_for(pool)).collect(steps=40)
    assert len(data) == 200
    for factory, (count, first) in zip(factories, shares, strict=True):
        host = factory()
        seen = host.reset(host.obs_space())
        for t in range(40):
            rows = 5 * t + first + np.arange(count)
            assert [plain(take(data.obs, row)) for row in rows] == plain_rows(host, seen)
            seen = host.act(buffers(take(data.action, rows)), host.obs_space())
            assert data.reward[rows].tolist() == seen.reward.tolist()
            assert data.terminated[rows].tolist() == seen.done.tolist()
    finals = take(data.next_obs["entities"], data.terminated)
    assert not any(len(entities.values) for entities in finals.values())
    assert not data.truncated.any()


def test_the_metrics_of_a_host_count_once():
    oracle = env_list(MultiSnake, 3)
    oracle.reset(oracle.obs_space())
    with rollout.Pool(partial(env_list, MultiSnake, 3), 1) as pool:
        policy, batch, ends = policy_for(pool), pool.recv(), 0
        for _ in range(40):
            actions = policy(batch)
            pool.send(actions)
            batch = pool.recv()
            expected = oracle.act(buffers(actions), oracle.obs_space()).metrics["history"]
            assert batch.metrics == {"history": tuple(vars(expected).values())}
            ends += batch.outcomes.terminated[0]
    assert 0 < ends < 40


def scripted_host(*observations):
    envs = iter([Scripted(each) for each in observations])
    return EnvList(lambda: next(envs), len(observations))


def test_a_host_may_mask_only_some_of_its_envs():
    ids = {"Wall": [0, 1, 2], "Unit": ["a", "b"], "Flag": ["flag"]}
    mask = [[True, False, False], [False, True, False]]
    masked = observation_with(move={"actor_types": ["Unit"], "mask": mask}, ids=ids)
    with rollout.Pool(
        partial(scripted_host, observation_with(ids=ids), masked), 1, num_workers=0
    ) as pool:
        found = pool.recv().obs["actions"]["move"]["mask"]
    assert [rows.tolist() for rows in found] == [[[True] * 3] * 2, mask]


def test_a_host_whose_visibility_skips_an_env_is_an_error():
    host = partial(
        scripted_host, observation_with(visible={"Unit": [True, False]}), observation_with()
    )
    message = r"visible\['Unit'\]: expected lengths \[2 2\], found \[2\]"
    with pytest.raises(rollout.EnvError, match=message), rollout.Pool(host, 1) as pool:
        pool.recv()


@pytest.mark.parametrize("hosted", [False, True])
def test_a_restart_cuts_the_lives_and_goes_on(tmp_path, hosted):
    roomy = partial(MultiSnake, board_size=1000)
    factory = partial(Mortal, roomy, tmp_path / "died")
    if hosted:
        factory = partial(EnvList, factory, 2)
    with rollout.Pool(factory, 1, on_failure="restart") as pool:
        collector = rollout.Collector(pool, policy_for(pool))
        with pytest.warns(rollout.RestartWarning):
            data = collector.collect(steps=6)
        assert pool.stats()["restarts"] == 1
    for env in range(1 + hosted):
        own = data[data.env_id == env]
        assert own.obs["global"].ravel().tolist() == [0, 1, 0, 1, 2, 3]
        assert own.next_obs["global"].ravel().tolist() == [1, 2, 1, 2, 3, 4]
        assert own.truncated.tolist() == [False, True, False, False, False, False]


def test_rust_hosts_follow_the_pools_seeds_also_after_a_restart():
    def starts(batch):
        return [rows.tobytes() for rows in batch.obs["entities"]["Food"]]

    def run(seed):
        factory = partial(seeded_host, rust_snakes, 3)
        with rollout.Pool(factory, 2, num_workers=1, seed=seed, on_failure="restart") as pool:
            batch = pool.recv(wait_all=True)
            with pytest.warns(rollout.RestartWarning):
                os.kill(pool.stats()["workers"][0]["pid"], signal.SIGKILL)
                pool.send(policy_for(pool)(batch))
                restarted = pool.recv(wait_all=True)
            assert restarted.first.tolist() == [True] * 6
            pool.reset(seed=9)
            return starts(batch) + starts(restarted), starts(pool.recv(wait_all=True))

    (first, reseeded), again, (other, other_reseeded) = run(0), run(0), run(1)
    assert (first, reseeded) == again
    assert len({*first, *other}) == 24
    assert reseeded == other_reseeded


def test_the_example_picks_the_best_cherries(capsys):
    runpy.run_path(str(ROOT / "examples/entities.py"), run_name="__main__")
    assert "mean return of 64 episodes: 1.000" in capsys.readouterr().out
