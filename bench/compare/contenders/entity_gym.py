"""entity-gym's vector envs, and rollout's stand-in for them."""

from contextlib import closing
from itertools import cycle
from typing import Any

from ragged_buffer import RaggedBufferI64

from bench.compare.contenders import Counts
from bench.compare.spec import CPUS, Workload
from bench.envs import allow_entity_gym
from bench.policies import draw_actions

allow_entity_gym()


def serial(workload: Workload) -> Counts:
    from entity_gym.env import EnvList

    return _step(workload, EnvList(workload.make_env, workload.num_envs))


def subprocess(workload: Workload, processes: int = CPUS) -> Counts:
    from entity_gym.env import ParallelEnvList

    return _step(workload, ParallelEnvList(workload.make_env, workload.num_envs, processes, "fork"))


def adapter(workload: Workload) -> Counts:
    from rollout.adapters.entity_gym import VecEnv

    return _step(workload, VecEnv(workload.make_env, workload.num_envs, CPUS))


def _step(workload: Workload, envs: Any) -> Counts:
    with closing(envs):
        draws = draw_actions(workload.action_space, workload.num_envs)
        actions = [{"move": RaggedBufferI64.from_array(draw[..., None])} for draw in draws]
        obs_space = envs.obs_space()
        envs.reset(obs_space)
        for action in cycle(actions):
            envs.act(action, obs_space)
            yield workload.num_envs
