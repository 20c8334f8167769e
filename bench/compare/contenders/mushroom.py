"""rollout's stand-in for MushroomRL's vector env, whose original is in no release."""

from itertools import cycle
from typing import Any

import numpy as np

from bench.compare.contenders import Counts
from bench.compare.contenders.limit import side_by_side
from bench.compare.spec import CPUS, Workload
from bench.policies import draw_actions


def grid_world() -> Any:
    from mushroom_rl.environments import GridWorld

    return GridWorld(height=8, width=8, goal=(7, 7))


def limit(workload: Workload) -> Counts:
    return side_by_side(_bare_loop, workload, CPUS)


def adapter(workload: Workload) -> Counts:
    """As MushroomRL's loop does it: reset the envs whose episode is over, then step them all."""
    from rollout.adapters.mushroom import MultiprocessEnvironment

    envs = MultiprocessEnvironment(workload.make_env, n_envs=workload.num_envs)
    everyone = np.ones(workload.num_envs, bool)
    over, steps = everyone, np.zeros(workload.num_envs, int)
    try:
        for actions in cycle(draw_actions(workload.action_space, workload.num_envs)):
            if over.any():
                envs.reset_all(over)
                steps[over] = 0
            _, _, absorbing, _ = envs.step_all(everyone, actions)
            steps += 1
            over = absorbing | (steps >= envs.info.horizon)
            yield workload.num_envs
    finally:
        envs.close_all()


def _bare_loop(workload: Workload, num_envs: int) -> Counts:
    envs = [workload.make_env() for _ in range(num_envs)]
    horizon, steps = envs[0].info.horizon, [0] * num_envs
    for env in envs:
        env.reset()
    for actions in cycle(map(list, draw_actions(workload.action_space, num_envs))):
        for index, (env, action) in enumerate(zip(envs, actions, strict=True)):
            steps[index] += 1
            if env.step(action)[2] or steps[index] >= horizon:
                env.reset()
                steps[index] = 0
        yield num_envs
