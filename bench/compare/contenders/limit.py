"""The limit: the workload's envs in bare loops, with no policy and nothing sent anywhere."""

import multiprocessing
import os
import time
from collections.abc import Callable
from itertools import cycle

import numpy as np

from bench.compare.contenders import Counts, without_filler
from bench.compare.spec import CPUS, Workload
from bench.policies import DRAWS, draw_actions

Loop = Callable[[Workload, int], Counts]

CACHE_LINE_WORDS = 16


def gymnasium(workload: Workload, processes: int = CPUS) -> Counts:
    return side_by_side(_gymnasium_loop, workload, processes)


def batched(workload: Workload) -> Counts:
    return side_by_side(_batched_loop, workload, CPUS)


def rlgym(workload: Workload) -> Counts:
    return side_by_side(_rlgym_loop, workload, CPUS)


def pettingzoo(workload: Workload) -> Counts:
    return side_by_side(_pettingzoo_loop, workload, CPUS)


def turn_based(workload: Workload) -> Counts:
    return side_by_side(_turn_based_loop, workload, CPUS)


def entity_gym(workload: Workload) -> Counts:
    return side_by_side(_entity_gym_loop, workload, CPUS)


def side_by_side(loop: Loop, workload: Workload, processes: int) -> Counts:
    """Let the loops run free, each with its share of the envs, and read their counters."""
    context = multiprocessing.get_context("fork")
    shares = np.array_split(range(workload.num_envs), min(processes, workload.num_envs))
    words = context.RawArray("q", len(shares) * CACHE_LINE_WORDS)
    counters = memoryview(words).cast("B").cast("q")[::CACHE_LINE_WORDS]

    def count(index: int) -> None:
        if len(shares) <= CPUS:  # The scheduler can leave two loops on one CPU for seconds.
            os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[index]])
        for steps in loop(workload, len(shares[index])):
            counters[index] += steps

    children = [context.Process(target=count, args=(i,), daemon=True) for i in range(len(shares))]
    for child in children:
        child.start()
    seen = 0
    while all(child.is_alive() for child in children):
        time.sleep(0.025)
        if all(counters):
            total = sum(counters)
            yield total - seen
            seen = total
    raise RuntimeError("a bare loop died")


def _gymnasium_loop(workload: Workload, num_envs: int) -> Counts:
    envs = [workload.make_env() for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    draws = draw_actions(workload.action_space, num_envs)
    # Python ints are the cheapest form of a discrete action.
    for actions in cycle([draw.tolist() if draw.ndim == 1 else list(draw) for draw in draws]):
        for env, action in zip(envs, actions, strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        yield num_envs


def _batched_loop(workload: Workload, num_envs: int) -> Counts:
    env = workload.make_env(num_envs)
    env.reset(seed=0)
    for actions in cycle(draw_actions(workload.action_space, num_envs)):
        _, _, terminated, truncated, _ = env.step(actions)
        yield without_filler(terminated, truncated)


def _rlgym_loop(workload: Workload, num_envs: int) -> Counts:
    envs = [workload.make_env() for _ in range(num_envs)]
    for env in envs:
        env.reset()
    draws = draw_actions(workload.action_space, workload.agents)
    actions = cycle([dict(zip(envs[0].agents, draw, strict=True)) for draw in draws])
    while True:
        for env in envs:
            _, _, terminated, truncated = env.step(next(actions))
            if all(terminated.values()) or all(truncated.values()):
                env.reset()
        yield num_envs * workload.agents


def _pettingzoo_loop(workload: Workload, num_envs: int) -> Counts:
    envs = [workload.make_env() for _ in range(num_envs)]
    for actions in cycle(draw_actions(workload.action_space, workload.agents)):
        for env in envs:
            if not getattr(env, "agents", None):
                env.reset()
            env.step(dict(zip(env.agents, actions, strict=True)))
        yield num_envs * workload.agents


def _turn_based_loop(workload: Workload, num_envs: int) -> Counts:
    """PettingZoo's usual loop. Only real moves count."""
    envs = [workload.make_env() for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    random = np.random.default_rng(0)
    preferences = cycle(random.permutation(workload.action_space.n).tolist() for _ in range(DRAWS))
    while True:
        for env in envs:
            obs, _, terminated, truncated, _ = env.last()
            while terminated or truncated:
                env.step(None)
                if not env.agents:
                    env.reset()
                obs, _, terminated, truncated, _ = env.last()
            env.step(next(filter(obs["action_mask"].item, next(preferences))))
        yield num_envs


def _entity_gym_loop(workload: Workload, num_envs: int) -> Counts:
    envs = [workload.make_env() for _ in range(num_envs)]
    from entity_gym.env import CategoricalAction

    for env in envs:
        env.reset()
    labels = envs[0].action_space()["move"].index_to_label
    actions = cycle(
        {"move": CategoricalAction(list(range(len(moves))), moves, labels)}
        for (moves,) in draw_actions(workload.action_space, 1)
    )
    while True:
        for env in envs:
            if env.act(next(actions)).done:
                env.reset()
        yield num_envs
