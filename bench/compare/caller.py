"""The caller's CPU time, which caps the rate on many cores: `python -m bench.compare.caller`.

The envs do nothing. Each pool is timed with few envs per worker and with many, and the two runs
are solved for a cost per row and a cost per process step. With fewer cores than workers, the times
include what the caller spends on waiting and on waking workers, so the rates are lower bounds.
"""

from collections.abc import Callable
from time import perf_counter, process_time

import cyclopts
import numpy as np

import rollout
from bench import envs, policies
from bench.compare.report import per_second, table
from bench.compare.workloads import BINARY

ENVS_PER_WORKER = 2, 32
COLLECT_STEPS = 64
WARM_UP_SECONDS = 0.2

Turn = Callable[[], int]  # It returns the number of transitions.


def pool_turn(pool: rollout.Pool, policy: policies.Policy) -> Turn:
    def turn() -> int:
        batch = pool.recv()
        pool.send(policy(batch.obs))
        return len(batch.outcomes)

    return turn


def collector_turn(pool: rollout.Pool, policy: policies.Policy) -> Turn:
    collector = rollout.Collector(pool, lambda batch: policy(batch.obs))
    return lambda: len(collector.collect(steps=COLLECT_STEPS))


INTERFACES = {"Pool": pool_turn, "Collector": collector_turn}


def repeat(turn: Turn, seconds: float) -> int:
    rows, end = 0, perf_counter() + seconds
    while perf_counter() < end:
        rows += turn()
    return rows


def process_steps(pool: rollout.Pool) -> int:
    return sum(worker["process_steps"] for worker in pool.stats()["workers"])


def measure(interface: str, workers: int, num_envs: int, seconds: float) -> list[float]:
    """Rows, process steps, and the caller's CPU seconds."""
    with rollout.Pool(envs.Null, num_envs, num_workers=workers, seed=0) as pool:
        turn = INTERFACES[interface](pool, policies.predrawn(BINARY, num_envs))
        repeat(turn, WARM_UP_SECONDS)
        steps_before, start = process_steps(pool), process_time()
        rows = repeat(turn, seconds)
        cpu_seconds = process_time() - start
        return [rows, process_steps(pool) - steps_before, cpu_seconds]


def row(interface: str, workers: int, seconds: float) -> list[str]:
    runs = np.array([measure(interface, workers, workers * n, seconds) for n in ENVS_PER_WORKER])
    per_row, per_step = np.linalg.solve(runs[:, :2], runs[:, 2])
    ceilings = [per_second(rows / cpu_seconds) for rows, _, cpu_seconds in runs]
    return [interface, str(workers), f"{per_row * 1e9:.0f}", f"{per_step * 1e6:.2f}", *ceilings]


def main(*workers: int, seconds: float = 1.0) -> None:
    """Print the caller's costs and the rows per second that they allow, by number of workers."""
    ceilings = [f"rows/s at most, {count} envs a worker" for count in ENVS_PER_WORKER]
    header = ["interface", "workers", "ns per row", "µs per process step", *ceilings]
    counts = workers or (2, 4, 8, 16, 32, 64)
    print(table(header, [row(name, count, seconds) for name in INTERFACES for count in counts]))


if __name__ == "__main__":
    cyclopts.run(main)
