"""`Replay` samples just the n-step transitions that a plain list of its rows has."""

import copy
import pickle
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

import rollout
from rollout import Replay
from tests.support import games
from tests.support.agents import Churn
from tests.support.envs import Counter, zeros
from tests.support.faults import Fault, sigkill
from tests.support.helpers import policy, two_workers
from tests.support.replay import VECTOR, ListReplay, Random, assert_agree, calls, check, sampled
from tests.support.rollouts import numbered, store

SPACES = {
    "vector": VECTOR,
    "discrete": spaces.Discrete(2),
    "nested": spaces.Dict(x=VECTOR, pair=spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(2)])),
    "ragged": spaces.Dict(
        units=spaces.Sequence(spaces.Dict(at=VECTOR, kind=spaces.Discrete(4)), stack=True), x=VECTOR
    ),
    "ragged twice": spaces.Sequence(spaces.Sequence(spaces.Discrete(9))),
    "text": spaces.Tuple([spaces.Text(4), VECTOR]),
}


class Watched(Churn):
    state_space = spaces.Box(0, np.inf, (1,), np.float64)

    def state(self):
        return np.array([next(iter(self.obs.values()))[2]])


class LosesLives(gym.Wrapper):
    """As Atari's life-loss wrapper: the game, and so the stack, goes on through a reset."""

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed) if seed is not None else (self.env.step(0)[0], {})


def frames_stored(replay, column=0):
    return len(np.unique(replay.__getstate__()["store"]["columns"][column]["ids"]))


def stacked(padding="reset", frame=(5, 6), depth=4, ending=0.08):
    env = Random(spaces.Box(0, 255, frame, np.uint8), ending=ending)
    return FrameStackObservation(env, depth, padding_type=padding)


def test_a_table_of_returns_at_the_ends_of_lives():
    for flags, last in [((True, False), 0), ((False, True), 1), ((True, True), 0)]:
        replay = Replay(9, n_step=3, gamma=0.5, seed=0)
        replay.add(calls(partial(Counter, 4, *flags), [1, 2, 2], envs=1))
        obs, _, reward, next_obs, discount = replay.sample(99)
        assert set(zip(obs[:, 0], reward, next_obs[:, 0], discount, strict=True)) == {
            (0, 1.75, 3, 0.125),
            (1, 1.75, 4, 0.125 * last),
            (2, 1.5, 4, 0.25 * last),
            (3, 1, 4, 0.5 * last),
            (0, 1, 1, 0.5),  # its later rows have not come
        }


@pytest.fixture(scope="module")
def twins():
    """The calls of two pools with one seed, which have the same life ids and observations."""
    env = partial(stacked, frame=(2,), depth=3)
    steps = np.random.default_rng(0).integers(1, 5, 12)
    return [calls(env, steps, lambda batch, n=n: zeros(batch) + n) for n in range(2)]


@pytest.mark.parametrize("seed", range(24))
def test_any_rows_in_any_order_through_saves(twins, seed, tmp_path):
    random = np.random.default_rng(seed)
    parts = [data for pair in zip(*twins, strict=True) for data in pair]
    if seed % 3 == 1:  # with gaps, and later calls before earlier ones
        parts = [parts[n][random.random(len(parts[n])) < 0.9] for n in random.permutation(24)]
    elif seed % 3 == 2:
        whole = rollout.concat(parts[:12])
        parts = [whole[rows] for rows in np.array_split(random.permutation(len(whole)), 6)]
    capacity, n_step = random.choice([1, 2, 7, 30, 60]), random.integers(1, 6)
    replay = Replay(capacity, n_step=n_step, frame_stack=[None, 3][seed % 2], seed=seed)
    oracle = ListReplay(capacity, n_step)
    for data in parts:
        replay.add(data)
        oracle.add(data)
        if random.random() < 0.1:
            replay.save(tmp_path / "replay")
            replay = Replay.load(tmp_path / "replay")
        if random.random() < 0.3 or data is parts[-1]:
            assert_agree(replay, oracle)


@pytest.mark.parametrize("kind", SPACES)
def test_spaces_as_observations_and_actions(kind, tmp_path):
    space = SPACES[kind]
    parts = calls(partial(Random, space, space), (4, 1, 3), lambda batch: batch.obs, envs=2)
    replay = check(parts, capacity=9)
    replay.save(tmp_path / "replay")
    if kind == "text":
        with pytest.raises(ValueError, match="allow_pickle"):
            Replay.load(tmp_path / "replay")
    others = Replay.load(tmp_path / "replay", allow_pickle=kind == "text"), copy.copy(replay)
    resumed = Replay(9, n_step=replay.n_step, gamma=replay.gamma)
    resumed.load_state_dict(replay.state_dict())
    expected = sampled(replay, 30)
    assert [sampled(other, 30) for other in (*others, resumed)] == [expected] * 3
    assert sampled(pickle.loads(pickle.dumps(replay)), 9) == sampled(replay, 9)


def test_agents_that_come_and_go_with_a_buffer_per_role():
    with rollout.Pool(Churn, num_envs=3, seed=0, roles=lambda _, agent: str(agent)[0]) as pool:
        collector = rollout.Collector(pool, dict.fromkeys("a(7de", zeros))
        parts = [collector.collect(total=n) for n in (30, 1, 1, 40, 9)]
    for role in parts[0]:
        check(part[role] for part in parts)
    with pytest.raises(TypeError, match="a Replay for each"):
        Replay(9).add(parts[0])


@pytest.mark.parametrize("parts", [(), (2,)])
def test_turn_based_games_with_a_global_state(parts):
    game = partial(games.Scramble, 4, parts)
    with rollout.Pool(game, 2, num_workers=0, seed=0, global_state=True) as pool:
        collector = rollout.Collector(pool, games.policy)
        collected = [collector.collect(steps=steps) for steps in [1] * 14 + [9, 2]]
    replay = check(collected)
    sample = copy.copy(replay).sample(99)
    assert sample.reward.shape == (99, *parts)
    assert (sample.global_state == sample.obs[:, :2]).all()
    assert (sample.next_global_state == sample.next_obs[:, :2]).all()
    assert replay.sample(3).global_state.shape == (3, 2)
    without = collected[-1][:]
    without.global_states = None
    with pytest.raises(ValueError, match="global_state to have one array as before, found no"):
        replay.add(without)
    with pytest.raises(ValueError, match="global_state to have no value as before"):
        check([without, collected[-1]])


def test_the_agents_of_an_env_share_its_global_state():
    with rollout.Pool(Watched, 2, num_workers=0, seed=0, global_state=True) as pool:
        collector = rollout.Collector(pool, zeros)
        parts = [collector.collect(steps=steps) for steps in (1, 1, 9)]
    whole = rollout.concat(parts)
    states = np.unique([whole.global_state, whole.next_global_state])
    assert frames_stored(check(parts, capacity=99), column=2) == len(states) < len(whole)


def test_lives_cut_by_a_restart_and_by_a_reset(tmp_path):
    fault = Fault(sigkill, nth=4, once=tmp_path / "once")
    with two_workers(fault, on_failure="restart") as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", rollout.RestartWarning)
        collector = rollout.Collector(pool, policy)
        parts = [collector.collect(steps=2), collector.collect(steps=4)]
        pool.reset()
        parts.append(collector.collect(steps=3))
    assert parts[1].truncated.any()
    check(parts, capacity=30)


def test_runs_that_share_their_keys_are_not_linked():
    first, other = numbered(1, rows=6), numbered(2, rows=6, life=np.ones(6, int))
    replay = Replay(20, n_step=6, seed=0)
    replay.add([first[:3], other[3:]])
    assert set(sampled(replay)) == set(sampled_apart(first[:3], other[3:]))


def test_a_run_that_goes_back_to_a_checkpoint_keeps_its_two_futures_apart():
    first, again = numbered(1, rows=6), numbered(1, rows=6, reward=np.full(6, 7.0))
    replay = Replay(20, n_step=6, seed=0)
    replay.add([first[:2], first[2:4], again[2:3], again[3:4], again[4:]])
    assert set(sampled(replay)) == set(sampled_apart(first[:4], again[2:]))


def sampled_apart(*parts):
    for data in parts:
        oracle = ListReplay(20, 6)
        oracle.add(data)
        yield from oracle.transitions()


def test_edits_before_adding_count_and_later_ones_do_not():
    (data,) = calls(Random, [8])
    data.obs *= 2
    data.reward = np.sign(data.reward - 0.5)
    data.terminated[4] = True
    check([data])
    data.next_obs[...] = 5
    replay = check([data])
    before = set(sampled(replay))
    data.obs[...] = data.action[...] = replay.sample(50).obs[...] = 1
    assert set(sampled(replay)) == before


def test_a_large_sample_stays_as_it_is_while_any_view_of_it_is_held():
    replay = Replay(9, seed=0)
    replay.add(numbered(0, rows=9, width=9999))
    views = [replay.sample(n).obs[::2, 5:] for n in (40, 20, 40, 60, 40, 40)]
    copies = copy.deepcopy(views)
    for n in (40, 20, 80):
        assert replay.sample(n).next_obs.shape == (n, 9999)
    assert all(map(np.array_equal, views, copies))


def test_vector_rewards():
    parts = calls(Random)
    for data in parts:
        data.reward = np.column_stack([data.reward, -data.step])
    assert check(parts).sample(5).reward.shape == (5, 2)


def test_it_fills_from_a_dataset(tmp_path):
    parts = calls(Random)
    store(tmp_path / "data", parts, both=(VECTOR, spaces.Discrete(3)))
    replay = Replay(20, n_step=3, gamma=0.9, seed=1)
    replay.add(rollout.load(tmp_path / "data"))
    assert set(sampled(replay)) == set(sampled(check(parts)))


def test_samples_are_uniform_and_follow_the_seed():
    replays = [Replay(10, seed=seed) for seed in (0, 0, 1, None, None)]
    for replay in replays:
        replay.add(numbered(0, rows=25, action=np.arange(25)))
    actions = [replay.sample(20_000).action for replay in replays]
    assert len({each.tobytes() for each in actions}) == 4
    assert np.abs(np.bincount(actions[0])[15:] - 2000).max() < 200
    assert replays[0].sample(0).obs.shape == (0, 2)


@pytest.mark.parametrize(
    ("env", "extra_frames"),
    [
        (stacked, 1),
        (partial(stacked, "zero"), 2),
        (lambda: LosesLives(stacked()), 1),
        (partial(stacked, frame=(4, 4), depth=2), 1),
    ],
)
def test_each_frame_of_a_stack_is_stored_once(env, extra_frames):
    parts = calls(env)
    depth = parts[0].obs.shape[1]
    check(parts, frame_stack=depth)
    replay, whole = check(parts, capacity=60, frame_stack=depth), rollout.concat(parts)
    assert frames_stored(replay) <= len(whole) + extra_frames * len(set(whole.life))


def test_each_observation_is_stored_once_and_freed_with_its_row():
    parts = calls(partial(Random, ending=0), [1] * 30)
    replay = Replay(12)
    replay.add(parts)
    assert frames_stored(replay) == 12 + 3
    assert sum(map(len, replay.__getstate__()["store"]["columns"][0]["blocks"])) <= 12 + 2 * 3


def test_stacks_with_custom_padding_and_in_dicts():
    check(
        calls(lambda: FrameStackObservation(Random(), 3, padding_type=np.ones(3, "f"))),
        frame_stack=3,
    )
    parts = calls(lambda: FrameStackObservation(Random(SPACES["nested"]), 2))
    check(parts, frame_stack=2)
    mixed = [data.map_obs(lambda obs: {"x": obs["x"], "now": obs["x"][:, -1]}) for data in parts]
    check(mixed, frame_stack={"x": 2})
    for wrong in (2, {"now": 3}, {"y": 2}):
        with pytest.raises(ValueError, match="now"):
            Replay(9, frame_stack=wrong).add(mixed)


@pytest.mark.parametrize(
    ("frame", "depth", "axis"),
    [((4, 8, 1), 4, -1), ((4, 4, 3), 4, -1), ((6, 3, 1), 3, -1), ((3, 4, 4), 4, 0), ((5,), 2, 0)],
)
def test_frames_joined_along_the_channels(frame, depth, axis):
    def joined(obs):
        return np.concatenate(obs.swapaxes(0, 1), axis if axis < 0 else 1)

    parts = calls(partial(stacked, "zero", frame, depth), (3, 1, 6))
    blank = numbered(0).map_obs(lambda obs: np.zeros((len(obs), *parts[0].obs.shape[1:]), "B"))
    parts = [data.map_obs(joined) for data in (blank, *parts)]  # blank frames fit any axis
    replay = check(parts, capacity=32, frame_stack=depth)
    assert frames_stored(replay) <= 32 + 2 * len(set(rollout.concat(parts).life))


def spoiled(name, change):
    def spoil(data):
        data = data[:]
        setattr(data, name, change(getattr(data, name)))
        return data

    return spoil


def flip_last_row(obs):
    obs[-1] = ~obs[-1]
    return obs


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (spoiled("obs", flip_last_row), "stack of 4 frames.* row 26"),
        (spoiled("next_obs", flip_last_row), "stack of 4 frames.* row 26"),
        (lambda data: data.map_obs(lambda obs: obs[:, ::-1]), "oldest first"),
        (spoiled("obs", lambda obs: obs / 255), "obs to have uint8 .* found float64"),
        (spoiled("next_obs", lambda obs: obs[:, :2]), r"next_obs to have .* \(4, 5, 6\)"),
        (spoiled("obs", lambda obs: {"x": obs}), "obs to have one array"),
        (spoiled("obs", lambda obs: obs[1:]), "27 rows of obs, found 26"),
        (spoiled("action", lambda action: action[:, None]), r"action .* shape \(1,\)"),
        (spoiled("reward", lambda reward: reward[:, None]), r"reward .* \(27, 1\)"),
        (spoiled("reward", lambda reward: reward.astype(object)), "found object"),
        (spoiled("next_row", lambda links: links + 99), "next_row below 27"),
        (spoiled("step", lambda step: step[1:]), r"step of shape \(27,\)"),
    ],
)
def test_bad_input_changes_nothing(spoil, message):
    parts = calls(stacked)
    replay = check(parts[:3], frame_stack=4)
    before = pickle.dumps(replay)
    with pytest.raises(ValueError, match=message):
        replay.add(spoil(parts[3]))
    assert pickle.dumps(replay) == before


def test_bad_arguments():
    for name, value in [("capacity", 0), ("n_step", 0), ("gamma", 1.1), ("frame_stack", 0)]:
        with pytest.raises(ValueError, match=name):
            Replay(**{"capacity": 9, name: value})
    with pytest.raises(TypeError, match="capacity"):
        Replay(1.5)
    replay = Replay(9, frame_stack=4)
    for data in calls(Random, [2]) + calls(partial(stacked, frame=(4,), depth=8), [9]):
        with pytest.raises(ValueError, match="stack of 4 frames"):
            replay.add(data)
    with pytest.raises(TypeError, match="expected a Rollout, found NoneType"):
        replay.add(None)
    replay.add(numbered(0)[:0])
    with pytest.raises(rollout.UsageError, match="empty"):
        replay.sample(1)
    replay.add(calls(stacked, [2]))
    assert len(replay) == 6


@pytest.mark.late
def test_a_state_is_a_copy_that_torch_loads_with_its_defaults(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr("rollout._data.replay.file._PIECE_BYTES", 1000)
    first, second = calls(stacked, [5, 9])
    replay, oracle = Replay(20, frame_stack=4), ListReplay(20, 3)
    replay.add(first)
    state = replay.state_dict()
    replay.add(second)
    torch.save(state, tmp_path / "checkpoint")
    resumed = Replay(20, n_step=3, frame_stack=4)
    resumed.add(second)
    resumed.load_state_dict(torch.load(tmp_path / "checkpoint"))
    oracle.add(first)
    assert_agree(resumed, oracle)
    resumed.add(second)
    oracle.add(second)
    assert_agree(resumed, oracle)


def test_a_state_that_does_not_fit_changes_nothing():
    replay = Replay(9)
    replay.add(numbered(0))
    before = pickle.dumps(replay)
    for state, message in [
        (Replay(8).state_dict(), "capacity 9, found 8"),
        (Replay(9, frame_stack=2).state_dict(), "frame_stack 1, found 2"),
        ({"npz": [b"damaged"]}, "cannot load the state"),
        ({"weight": 1}, r"state_dict\(\) gave, found \['weight'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.load_state_dict(state)
    assert pickle.dumps(replay) == before
    replay.load_state_dict(Replay(9).state_dict())
    assert len(replay) == 0


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, *_, **__):
        file.write(b"half")
        raise OSError("no space left")

    replay, path = Replay(9, n_step=2), tmp_path / "replay.npz"
    replay.save(path)
    replay.add(numbered(0))
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        replay.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert (len(Replay.load(path)), Replay.load(path).n_step) == (0, 2)


def test_damaged_files_and_other_versions_are_refused(tmp_path, monkeypatch):
    replay, path = check([numbered(0, width=999)]), tmp_path / "replay"
    replay.save(path)
    whole = path.read_bytes()
    at = whole.index(numbered(0, width=999).obs[1].tobytes())
    for damaged in (b"", whole[:-30], whole[:at] + bytes(9) + whole[at + 9 :]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot load"):
            Replay.load(path)
    path.write_bytes(whole)
    monkeypatch.setattr("rollout._data.replay.file.VERSION", 0)
    with pytest.raises(ValueError, match=r"expected the format .* found \('rollout.Replay', 1\)"):
        Replay.load(path)
