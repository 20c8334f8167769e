"""The automatic minimum and grouping beside fixed ones: `python -m bench.costs.batch_sizer`."""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import cyclopts
import gymnasium as gym
import numpy as np

import rollout
from bench import envs
from bench.compare.report import per_second, table
from bench.compare.spec import CPUS
from rollout._collect.act import Policy
from rollout._pool import shard

Turn = Callable[[rollout.Pool, Policy], int]  # does some work, and counts its transitions


def compute(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class Uneven(envs.Null):
    """Computes for 20 us a step, but one step in a hundred takes 2 ms."""

    def step(self, action: int) -> tuple:
        compute(2e-3 if random.random() < 0.01 else 2e-5)
        return super().step(action)


def stepping(pool: rollout.Pool, policy: Policy) -> int:
    batch = pool.recv()
    pool.send(policy(batch))
    return len(batch)


def collecting(pool: rollout.Pool, policy: Policy) -> int:
    return len(rollout.Collector(pool, policy).collect(steps=32))


CARTPOLE = partial(rollout.Pool, partial(gym.make, "CartPole-v1"), 64)
CASES = {
    "even: cartpole": (CARTPOLE, stepping),
    "even, with a `Collector`": (CARTPOLE, collecting),
    "even, a CPU to spare": (partial(CARTPOLE, num_workers=max(1, CPUS - 1)), stepping),
    "uneven: computing": (partial(rollout.Pool, Uneven, 64), stepping),
    "uneven: waiting": (partial(rollout.Pool, envs.Waiting, 32, num_workers=32), stepping),
}


def rate(
    pool: rollout.Pool, minimum: int | None, turn: Turn, policy_seconds: float, seconds: float
) -> float:
    def policy(batch: rollout.Batch) -> np.ndarray:
        compute(policy_seconds)
        return actions[: len(batch)]

    pool.min_process_steps = minimum
    actions, steps, start = np.zeros(pool.num_envs, int), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        steps += turn(pool, policy)
    return steps / elapsed


def hand_settings(make_pool: partial, stack: ExitStack) -> dict[str, tuple[rollout.Pool, int]]:
    """A pool for each grouping, which is no setting of the pool, each with several minimums."""
    settings = {}
    for groups in (1, 2, 4):
        with patch.object(shard, "GROUPS", groups):
            pool = stack.enter_context(make_pool())
        if (total := groups * pool.num_workers) <= pool.num_envs:
            for minimum in sorted({1, 2, 3, total // 4, total // 2, total}):
                if 0 < minimum <= total:
                    settings[f"{groups} and {minimum}"] = pool, minimum
    return settings


def main(*, rounds: int = 5, seconds: float = 0.15) -> None:
    rows = []
    for name, (make_pool, turn) in CASES.items():
        with make_pool() as automatic, ExitStack() as stack:
            by_hand = hand_settings(make_pool, stack)
            for policy_ms in (0, 0.1, 1, 5):
                time_it = partial(rate, turn=turn, policy_seconds=policy_ms / 1e3, seconds=seconds)
                time_it(automatic, None)  # until the estimates have forgotten the last policy
                tried = {label: time_it(*setting) for label, setting in by_hand.items()}
                # The best are timed again, or the luckiest of many would win.
                finalists = sorted(tried, key=tried.__getitem__)[-3:]
                settings = [(automatic, None), *map(by_hand.__getitem__, finalists)]
                rates = [[time_it(*setting) for setting in settings] for _ in range(rounds)]
                ours, *theirs = np.median(rates, axis=0)
                best = [per_second(max(theirs)), finalists[np.argmax(theirs)]]
                share = f"{ours / max(theirs):.0%}"
                rows.append([name, f"{policy_ms} ms", per_second(ours), *best, share])
    print(table(["envs", "policy", "automatic", "by hand", "groups and minimum", "share"], rows))


if __name__ == "__main__":
    cyclopts.run(main)
