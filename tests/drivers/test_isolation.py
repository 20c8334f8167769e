"""Envs that may share state get a process each, unless the user says how many workers to use."""

import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import rollout
from rollout._os.cpus import usable_cpus
from rollout.adapters.gymnasium import VectorEnv
from tests.support.envs import Mine
from tests.support.faults import Tracer
from tests.support.helpers import output_of, sb3_envs

pytestmark = pytest.mark.usefixtures("start_method")
ENVS = 3 * usable_cpus()
cartpole = partial(gym.make, "CartPole-v1")


def processes(envs):
    """For each env, how many are in its process."""
    pool = getattr(envs, "_pool", None) or envs.pool
    with pool:
        found = pool.apply(lambda env: os.getpid())
    return [found.count(pid) for pid in found]


@pytest.mark.parametrize("drop_in", [VectorEnv, pytest.param(sb3_envs, marks=pytest.mark.late)])
@pytest.mark.parametrize(
    ("factory", "together"),
    [
        (lambda: gym.wrappers.NormalizeObservation(cartpole()), 3),
        (lambda: Mine(cartpole()), 1),
        (lambda: gym.wrappers.TransformReward(cartpole(), lambda reward: reward), 1),
        (lambda: gym.wrappers.TimeLimit(Tracer(), 5), 1),
    ],
)
def test_a_drop_in_shares_workers_only_among_checked_envs(drop_in, factory, together):
    assert processes(drop_in([factory] * ENVS)) == [together] * ENVS


@pytest.mark.late
def test_the_other_ways_to_a_drop_in(monkeypatch):
    from mushroom_rl.environments import InvertedPendulum
    from stable_baselines3.common.env_util import make_vec_env

    from rollout.adapters.mushroom import MultiprocessEnvironment
    from rollout.adapters.sb3 import VecEnv

    assert processes(VectorEnv([Tracer] * 4, num_workers=2)) == [2] * 4
    # With one CPU it takes the fewest workers to tell, and each that is spawned imports torch.
    monkeypatch.setattr("rollout._pool.pool.usable_cpus", lambda: 1)
    assert processes(MultiprocessEnvironment(InvertedPendulum, n_envs=2)) == [1] * 2
    assert processes(make_vec_env("CartPole-v1", 3, vec_env_cls=VecEnv)) == [3] * 3


def test_an_unchecked_env_among_checked_ones_is_alone_and_keeps_its_place():
    def build(at):
        env = Mine(cartpole()) if at == 2 else cartpole()
        env.unwrapped.place = at
        return env

    envs = VectorEnv([partial(build, at) for at in range(ENVS)])
    assert envs.get_attr("place") == tuple(range(ENVS))
    serial = gym.vector.SyncVectorEnv([cartpole] * ENVS)
    assert (envs.reset(seed=0)[0] == serial.reset(seed=0)[0]).all()
    assert processes(envs) == [2, 2, 1, *[3] * (ENVS - 3)]


def test_each_env_is_built_once(tmp_path):
    def make():
        with (tmp_path / "log").open("a") as log:
            log.write("x")
        return Tracer()

    VectorEnv([make] * ENVS).close()
    assert (tmp_path / "log").read_text() == "x" * ENVS


def test_max_concurrency_holds_with_a_process_per_env():
    class Timed(CartPoleEnv):
        def step(self, action):
            began = time.monotonic()
            time.sleep(0.02)
            return *super().step(action)[:4], {"from": began, "to": time.monotonic()}

    envs = VectorEnv([Timed] * 6, max_concurrency=2)
    envs.reset()
    infos = envs.step(np.zeros(6, int))[4]
    assert max(((infos["from"] <= t) & (t < infos["to"])).sum() for t in infos["from"]) <= 2
    assert processes(envs) == [1] * 6


@pytest.mark.parametrize(("context", "forks"), [("fork", 1), ("spawn", 0), ("forkserver", 0)])
@pytest.mark.late
def test_the_drop_ins_honour_their_start_method(context, forks, monkeypatch):
    monkeypatch.setattr(os, "mark", 1, raising=False)
    for envs in (VectorEnv([cartpole], context=context), sb3_envs([cartpole], context)):
        with envs._pool as pool:
            assert pool.apply(lambda env: getattr(os, "mark", 0)) == [forks]


BALLS = """
    import os, sys, numpy as np, rollout
    from rollout._os.cpus import usable_cpus
    from tests.support.faults import Tracer
    import pybullet
    def connect():
        if not pybullet.isConnected():
            pybullet.connect(pybullet.DIRECT)
    class Eager(Tracer):
        def __init__(self):
            super().__init__()
            connect()
    class Lazy(Tracer):
        def reset(self, **keywords):
            connect()
            return super().reset(**keywords)
    class Importing(Tracer):
        def step(self, action):
            import libsumo
    class Innocent(Tracer):
        nest = "which is also the name of a simulator"
        def home(self):
            return self.nest
    envs = 2 * usable_cpus()
    for kind, workers in zip([Eager, Lazy, Importing, Innocent, Eager], [None] * 4 + [1]):
        with rollout.Pool(kind, envs, num_workers=workers, seed=0) as pool:
            obs = pool.recv(wait_all=True).obs
            print(envs // pool.num_workers, pool.env_ids == list(range(envs)), obs[-1, 0])
"""


def test_a_pool_gives_a_process_each_only_to_simulators_that_need_one():
    shares, in_order, firsts = zip(*map(str.split, output_of(BALLS).splitlines()), strict=True)
    assert list(map(int, shares)) == [1, 1, 1, 2, 2 * usable_cpus()]
    assert set(in_order) == {"True"} and len(set(firsts)) == 1  # seeds follow ids, not workers


def test_pybullet_envs_of_a_drop_in_each_have_their_own_world():
    source = """
        import gymnasium as gym, numpy as np
        from rollout.adapters.gymnasium import VectorEnv
        class Fall(gym.Env):
            observation_space = gym.spaces.Box(-np.inf, np.inf, (), np.float64)
            action_space = gym.spaces.Discrete(1)
            def reset(self, **_):
                import pybullet as p
                self.p = p
                p.connect(p.DIRECT)
                p.setGravity(0, 0, -10)
                self.ball = p.createMultiBody(1)
                return np.zeros(()), {}
            def step(self, action):
                self.p.stepSimulation()
                return np.array(self.p.getBaseVelocity(self.ball)[0][2]), 0, False, False, {}
        envs = VectorEnv([Fall] * 6)
        envs.reset()
        print(*envs.step(np.zeros(6, int))[0] * 240)
        envs.close()
    """
    assert list(map(float, output_of(source).split())) == pytest.approx([-10] * 6)


def test_a_pool_shares_workers_among_any_other_envs():
    with rollout.Pool(Tracer, ENVS) as pool:
        assert pool.num_workers == usable_cpus()
