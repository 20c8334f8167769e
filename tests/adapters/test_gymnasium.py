import multiprocessing
import os
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    ResetNeeded,
)
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

import rollout
from rollout._tree import objects
from rollout.adapters.gymnasium import VectorEnv
from tests.support.adapter_envs import (
    INFO_VALUES,
    Duel,
    Random,
    Troubled,
    any_spaces,
    assert_same,
    info_keys,
)
from tests.support.envs import Counter, Echo, Scripted

cartpole = partial(gym.make, "CartPole-v1")


def build(env_fns, num_workers=0, **keywords):
    return closing(VectorEnv(env_fns, num_workers=num_workers, **keywords))


def check_against_sync(data, num_workers):
    draw = data.draw
    env_fn = partial(
        Random, draw(any_spaces), draw(any_spaces), draw(info_keys), draw(st.floats(0, 0.6))
    )
    env_fns = [env_fn] * draw(st.integers(1, 5))
    mode, seed = draw(st.sampled_from(AutoresetMode)), draw(st.integers(0, 2**40))
    rng = np.random.default_rng(seed)
    oracle = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with build(env_fns, num_workers, autoreset_mode=mode) as envs:

        def reset(seed=None, **options):
            found = envs.reset(seed=seed, options=dict(options) or None)
            assert_same(found, oracle.reset(seed=seed, options=options or None))

        for name in ("observation_space", "action_space", "single_action_space", "metadata"):
            assert getattr(envs, name) == getattr(oracle, name)
        reset(seed)
        envs.action_space.seed(seed)
        for _ in range(20):
            actions = envs.action_space.sample()
            expected = oracle.step(actions)
            assert_same(envs.step(actions), expected)
            mask = rng.random(len(env_fns)) < 0.1
            if mode is AutoresetMode.DISABLED:
                mask |= expected[2] | expected[3]
            if mask.any():
                reset(reset_mask=mask, level=3)
            if rng.random() < 0.1:
                reset([None if env % 2 else env for env in range(len(env_fns))])
        assert_same(envs.get_attr("calls"), oracle.get_attr("calls"))


@settings(max_examples=100)
@given(st.data())
def test_equals_sync_vector_env(data):
    check_against_sync(data, num_workers=0)


@settings(max_examples=8)
@given(st.data())
def test_equals_sync_vector_env_in_processes(data):
    check_against_sync(data, num_workers=2)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_equals_sync_vector_env_under_wrappers(mode):
    def run(envs):
        envs = wrappers.RecordEpisodeStatistics(wrappers.ClipAction(envs))
        if mode is AutoresetMode.NEXT_STEP:
            envs = wrappers.NormalizeObservation(envs)
        with closing(wrappers.DictInfoToList(wrappers.NormalizeReward(envs))) as outer:
            actions = np.random.default_rng(0).normal(size=(30, 3, 1))  # float64, as users have
            steps = [outer.reset(seed=1), *map(outer.step, actions)]
        episodes = [info["episode"] for step in steps for info in step[-1] if "episode" in info]
        assert len(episodes) >= 9
        return [step[:-1] for step in steps], [(each["r"], each["l"]) for each in episodes]

    env_fns = [partial(gym.make, "Pendulum-v1", max_episode_steps=n) for n in (5, 6, 7)]
    expected = run(SyncVectorEnv(env_fns, autoreset_mode=mode))
    assert_same(run(VectorEnv(env_fns, autoreset_mode=mode)), expected)


def test_a_masked_reset_keeps_the_statistics_of_the_other_envs():
    with build([partial(Counter, 1), partial(Counter, 2)], autoreset_mode="Disabled") as inner:
        envs = wrappers.RecordEpisodeStatistics(inner)
        envs.reset()
        envs.reset(options={"reset_mask": envs.step([0, 0])[2]})
        assert envs.step([0, 0])[4]["episode"]["r"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 0.7], np.array([1, 0.7])),
        ([True, 2], np.array([1, 2])),
        ([0.5, None], np.array([0.5, None])),
        ([{"a": 1}, 2], np.array([{"a": 1}, 2])),
        ([np.int8([1]), np.float32([0.5])], np.float32([[1], [0.5]])),
        ([True, None], np.array([True, None])),
        ([np.int32(1), np.float32(0.5)], np.array([1, 0.5])),
        ([np.zeros((1, 2)), np.zeros((2, 1))], objects([np.zeros((1, 2)), np.zeros((2, 1))])),
        ([np.zeros(1), np.zeros(2)], np.array([np.zeros(1), np.zeros(2)], object)),
    ],
)
def test_infos_of_mixed_types_keep_their_values(values, expected):
    with build([partial(Scripted, [{"info": {"x": value}}]) for value in values]) as envs:
        envs.reset()
        assert_same(envs.step([0, 0])[4], {"x": expected, "_x": np.ones(2, bool)})


@settings(max_examples=60)
@given(info_keys, st.sampled_from([None, "reversed", "renamed"]), st.integers(0, 99))
def test_infos_with_the_same_keys_equal_those_of_sync_vector_env(keys, change, seed):
    rng = np.random.default_rng(seed)
    infos = [{key: INFO_VALUES[key](rng) for key in keys[:3]} for _ in range(4)]
    if change == "reversed":
        infos[-1] = dict(reversed(infos[-1].items()))
    if change == "renamed":
        infos[-1] = {8 if key == 7 else key.upper(): value for key, value in infos[-1].items()}
    env_fns = [partial(Scripted, [{"info": info}]) for info in infos]
    oracle = SyncVectorEnv(env_fns)
    with build(env_fns) as envs:
        envs.reset()
        oracle.reset()
        assert_same(envs.step([0] * 4)[4], oracle.step([0] * 4)[4])


def test_the_final_observation_is_as_the_env_gave_it_before_its_reset():
    class Reusing(Counter):
        buffer = np.zeros(1)  # wider than the space, and overwritten by the reset

        def reset(self, **keywords):
            self.buffer[:] = 0
            return self.buffer, {}

        def step(self, action):
            self.buffer[:] = 0.1
            return self.buffer, 0, True, False, {}

    with build([Reusing], autoreset_mode="SameStep") as envs:
        envs.reset()
        assert_same(envs.step([0])[4]["final_obs"][0], np.array([0.1]))


def test_results_belong_to_the_caller():
    with build([Counter] * 2, 1, copy=False, autoreset_mode="Disabled") as envs:
        first, _ = envs.reset()
        second = envs.step([0, 0])[0]
        assert first.tolist() == [[0], [0]]
        second += 50
        third, _ = envs.reset(options={"reset_mask": np.array([True, False])})
        assert third.tolist() == [[0], [1]]


def test_an_unseeded_reset_keeps_the_seed_that_the_factory_set():
    def seeded():
        env = cartpole()
        env.reset(seed=5)
        return env

    with build([seeded]) as envs:
        assert_same(envs.reset(), SyncVectorEnv([seeded]).reset())
        assert envs.np_random_seed == (5,)


def test_global_generators_follow_the_callers_and_differ_between_workers():
    def draws(seed):
        np.random.seed(seed)
        env_fn = lambda: Scripted([{"reward": np.random.rand()}])  # noqa: E731
        with build([env_fn] * 2, 2) as envs:
            envs.reset()
            return envs.step([0, 0])[1].tolist()

    first = draws(0)
    assert draws(0) == first
    assert len({*first, *draws(1)}) == 4


def test_calls_attributes_and_rendering():
    with build([partial(cartpole, render_mode="rgb_array")] * 2, 2) as envs:
        envs.reset(seed=0)
        envs.set_attr("gravity", [1.0, 2.0])
        envs.set_attr("force_mag", 3.0)
        assert envs.call("get_wrapper_attr", "gravity") == envs.get_attr("gravity") == (1.0, 2.0)
        assert [env.force_mag for env in envs.get_attr("unwrapped")] == [3.0, 3.0]
        assert envs.render_mode == "rgb_array"
        assert [frame.shape for frame in envs.render()] == [(400, 600, 3)] * 2
        with pytest.raises(AttributeError, match="missing"):
            envs.get_attr("missing")
        with pytest.raises(ValueError, match="own method"):
            envs.call("step", 0)
        with pytest.raises(ValueError, match="expected 2 values for 'gravity', found 1"):
            envs.set_attr("gravity", [1.0])
        assert envs.step([0, 0])[1].tolist() == [1, 1]


def test_observation_modes():
    boxes = [spaces.Box(0, high, (2,)) for high in (1, 2)]
    env_fns = [partial(Scripted, [], box) for box in boxes]
    with pytest.raises(RuntimeError, match=r"in env 1; observation_mode='different'"):
        build(env_fns)
    with build(env_fns, observation_mode="different") as envs:
        assert envs.observation_space.high.tolist() == [[1, 1], [2, 2]]
        assert envs.reset()[0] in envs.observation_space
    pair = spaces.Box(0, 5, (2, 2)), spaces.Box(0, 5, (2,))
    with build(env_fns, observation_mode=pair) as envs:
        assert (envs.observation_space, envs.single_observation_space) == pair
    with pytest.raises(RuntimeError, match="shapes and dtypes"):
        build(env_fns, observation_mode=(pair[0], spaces.Box(0, 5, (3,))))


@pytest.mark.parametrize(
    ("env_fns", "keywords", "error", "message"),
    [
        ([cartpole, Counter], {}, RuntimeError, r"env 1 has float32 of shape \(1,\)$"),
        (
            [partial(Scripted, [], action_space=spaces.Box(0, high)) for high in (1, 2)],
            {},
            RuntimeError,
            "expected the action space",
        ),
        ([lambda: 1 / 0], {}, ZeroDivisionError, "division"),
        ([Duel], {}, TypeError, "Gymnasium env with one agent"),
        (["CartPole-v1"], {}, TypeError, "functions that build"),
        ([], {}, ValueError, "at least 1"),
        ([cartpole], {"observation_mode": "other"}, ValueError, "observation_mode"),
        ([cartpole], {"observation_mode": (1, 2)}, TypeError, "pair of spaces"),
        ([cartpole], {"context": "other"}, ValueError, "other"),
        ([cartpole], {"worker": print}, ValueError, "worker"),
        ([cartpole], {"max_concurrency": 0}, ValueError, "max_concurrency"),
        ([cartpole], {"max_concurrency": 1.5}, ValueError, "max_concurrency"),
    ],
)
def test_bad_arguments(env_fns, keywords, error, message):
    with pytest.raises(error, match=message):
        build(env_fns, **keywords)


def test_max_concurrency_limits_the_workers():
    def with_pid():
        env = Counter()
        env.pid = os.getpid()
        return env

    with build([with_pid] * 4, 4, max_concurrency=2) as envs:
        assert len(set(envs.get_attr("pid"))) == 2


def test_misuse_raises_and_loses_nothing():
    with build([partial(Counter, 2)] * 2, autoreset_mode="Disabled") as envs:
        for wait in (envs.reset_wait, envs.step_wait, envs.call_wait):
            with pytest.raises(NoAsyncCallError):
                wait()
        with pytest.raises(ResetNeeded):
            envs.step([0, 0])
        with pytest.raises(ResetNeeded):
            envs.reset(options={"reset_mask": np.array([True, False])})
        envs.reset()
        for actions, error in [([0], ValueError), (np.zeros(3), ValueError), (0, TypeError)]:
            with pytest.raises(error, match="actions"):
                envs.step(actions)
        for mask in ([True, True], np.ones(2), np.ones(3, bool), np.zeros(2, bool)):
            with pytest.raises((TypeError, ValueError), match="reset_mask"):
                envs.reset(options={"reset_mask": mask})
        envs.step_async([0, 0])
        starts = [envs.reset, envs.render, lambda: envs.step([0, 0]), lambda: envs.set_attr("a", 1)]
        for start in starts:
            with pytest.raises(AlreadyPendingCallError):
                start()
        assert envs.step_wait()[0].tolist() == [[1], [1]]
        assert envs.step([0, 0])[2].all()
        envs.reset(options={"reset_mask": np.array([True, False])})
        with pytest.raises(ResetNeeded, match=r"envs \[1\]"):
            envs.step([0, 0])
    for start in [*starts, envs.step_wait]:
        with pytest.raises(ClosedEnvironmentError):
            start()


@pytest.mark.parametrize(
    ("space", "actions"),
    [(spaces.Box(0, 1), np.array([[0.1]])), (spaces.Discrete(2), np.int8([-1]))],
)
def test_actions_reach_the_env_as_given(space, actions):
    with build([partial(Scripted, [], action_space=space)]) as envs:
        envs.reset()
        envs.step(actions)
        assert_same(envs.get_attr("action"), tuple(actions))


def test_a_custom_space_works_with_shared_memory():
    class Words(gym.Space):
        def sample(self):
            return "start"

        def __eq__(self, other):
            return isinstance(other, Words)

    with build([partial(Echo, Words())] * 2, 1) as envs:
        assert envs.reset()[0] == ("start", "start")
        assert envs.step(("a", "b"))[0] == ("a", "b")


def test_a_wait_that_timed_out_can_be_repeated_or_replaced_by_a_reset(tmp_path):
    gate = tmp_path / "gate"
    with build([partial(Troubled, gate)] * 2, 2) as envs:

        def time_out(wait):
            with pytest.raises(multiprocessing.TimeoutError):
                wait(timeout=0.05)
            gate.touch()

        envs.reset()
        envs.step_async([0, 2])
        time_out(envs.step_wait)
        assert envs.step_wait(timeout=60)[0].tolist() == [1, 1]
        gate.unlink()
        envs.call_async("wait")
        time_out(envs.call_wait)
        assert envs.call_wait() == ("opened", "opened")
        gate.unlink()
        envs.step_async([0, 2])
        time_out(envs.step_wait)
        assert envs.reset()[0].tolist() == [0, 0]
        assert envs.step([0, 0])[0].tolist() == [1, 1]


def test_close_ends_a_step_that_hangs(tmp_path):
    envs = VectorEnv([partial(Troubled, tmp_path / "never")])
    envs.reset()
    envs.step_async([2])
    with pytest.warns(UserWarning, match="pending"):
        envs.close()
    assert envs.closed


def test_an_envs_exception_keeps_its_type_and_its_traceback():
    with build([Troubled] * 2, 2) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError, match="no such luck") as caught:
            envs.step([0, 1])
        assert caught.value.__cause__.env_ids == [1]
        assert "adapter_envs.py" in str(caught.value.__cause__)
        with pytest.raises(rollout.EnvError, match="no such luck"):
            envs.step([0, 0])


def test_a_dead_worker_raises():
    with build([Troubled] * 2, 2) as envs:
        envs.reset()
        with pytest.raises(rollout.WorkerDied, match="code 7"):
            envs.step([0, 3])
