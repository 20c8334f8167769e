"""The automatic `min_process_steps` beside every hand setting: `python -m bench.pace`."""

import random
import time
from functools import partial
from statistics import median

import cyclopts
import gymnasium as gym
import numpy as np

import rollout
from bench import envs
from bench.report import per_second, table


def compute(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class Uneven(envs.Null):
    """Computes for 20 us a step, but one step in a hundred takes 2 ms."""

    def step(self, action: int) -> tuple:
        compute(2e-3 if random.random() < 0.01 else 2e-5)
        return super().step(action)


POOLS = {
    "even: cartpole": partial(rollout.Pool, partial(gym.make, "CartPole-v1"), 64),
    "uneven: computing": partial(rollout.Pool, Uneven, 64),
    "uneven: waiting": partial(rollout.Pool, envs.Waiting, 32, num_workers=32),
}


def rate(pool: rollout.Pool, minimum: int | None, policy_seconds: float, seconds: float) -> float:
    pool.min_process_steps = minimum
    actions, steps, start = np.zeros(pool.num_envs, int), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        batch = pool.recv()
        compute(policy_seconds)
        pool.send(actions[: len(batch)])
        steps += len(batch)
    return steps / elapsed


def main(*, rounds: int = 3, seconds: float = 0.25) -> None:
    rows = []
    for name, make_pool in POOLS.items():
        with make_pool() as pool:
            groups = min(pool.num_envs, 2 * pool.num_workers)
            minimums = [None, *sorted({1, 2, 3, groups // 4, groups // 2, groups} - {0})]
            for policy_ms in (0, 0.1, 5):
                time_it = partial(rate, pool, policy_seconds=policy_ms / 1e3, seconds=seconds)
                time_it(None)  # until the estimates have forgotten the last policy
                rates = np.array([list(map(time_it, minimums)) for _ in range(rounds)])
                automatic, *by_hand = map(median, rates.T)
                best = f"{per_second(max(by_hand))} at {minimums[1 + np.argmax(by_hand)]}"
                share = f"{automatic / max(by_hand):.0%}"
                rows.append([name, f"{policy_ms} ms", per_second(automatic), best, share])
    print(table(["envs", "policy", "automatic", "best by hand", "share"], rows))


if __name__ == "__main__":
    cyclopts.run(main)
