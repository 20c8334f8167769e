"""Memory and start-up against their targets: `python -m bench.costs.footprint`.

Each figure comes from a fresh Python that runs one of the programs below and prints a number.
"""

import subprocess
import sys
from statistics import median
from typing import Annotated

import cyclopts
from cyclopts import Parameter
from cyclopts.validators import Number

from bench.compare.process import ENVIRONMENT
from bench.compare.report import table

MB = 1e6
WORKER_TARGET_MB = 15
LARGE_FRAMES_TARGET_MB = 200
ROLLOUT_TARGET = 1.2
START_TARGET = 1.5

# Resident size counts every page of shared memory that the process has touched.
BARE_MEMORY = """
from bench import envs
built = [envs.{env}() for _ in range(32)]
for env in built:
    env.reset()
import resource
print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
"""

WORKER_MEMORY = """
import numpy as np, psutil, rollout
from bench import envs
with rollout.Pool(envs.{env}, 64, num_workers=2, seed=0) as pool:
    for _ in range(2000):
        pool.send(np.zeros(len(pool.recv()), np.int64))
    print(max(psutil.Process(each["pid"]).memory_info().rss for each in pool.stats()["workers"]))
"""

LARGE_FRAMES_MEMORY = """
import numpy as np, rollout
from bench import envs
with rollout.Pool(lambda: envs.Drawing((5_000_000,), np.float32), 2, num_workers=1) as pool:
    sizes = []
    for _ in range(1300):  # past the ends of episodes
        pool.send(np.zeros(len(pool.recv()), np.int64))
        sizes.append(pool.stats()["workers"][0]["memory_bytes"])
    print(np.median(sizes))
"""

# Growth in resident size sees what tracemalloc cannot: shared memory, and C's own allocations.
# The first call pays for the collector's working space, which is not the result's. It is kept, or
# the second would use its memory.
ROLLOUT_MEMORY = """
import ctypes, gc, numpy as np, psutil, rollout
from bench import envs

def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss

COLUMNS = "obs action reward terminated truncated env_id agent t life step next_row".split()
with rollout.Pool(envs.{env}, 64, seed=0) as pool:
    random = np.random.default_rng(0)
    collector = rollout.Collector(pool, lambda batch: random.integers(2, size=len(batch)))
    first = collector.collect(steps=128)
    before = resident()
    kept = [collector.collect(steps=128) for _ in range({calls})]
    # Reading builds any lazy column, and maps pages that only a worker has touched so far.
    columns = [getattr(data, name) for data in kept for name in COLUMNS]
    for column in columns:
        column.max()
    print((resident() - before) / sum(column.nbytes for column in columns))
"""

BARE_START = """
import time
start = time.perf_counter()
import gymnasium
gymnasium.make("CartPole-v1")
print(time.perf_counter() - start)
"""

POOL_START = """
import time
{before}
start = time.perf_counter()
import rollout
with rollout.Pool("CartPole-v1", 2, num_workers=2) as pool:
    pool.recv(wait_all=True)
    print(time.perf_counter() - start)
"""


def run(program: str, **fields: object) -> float:
    command = [sys.executable, "-c", program.format(**fields)]
    return float(subprocess.check_output(command, env=ENVIRONMENT, timeout=120))


def row(name: str, measured: float, target: float, unit: str, detail: str) -> list[str]:
    verdict = "met" if measured < target else "missed"
    return [name, f"{measured:.2f}{unit}", f"under {target:g}{unit}", verdict, detail]


def worker_memory(env: str) -> list[str]:
    bare, worker = run(BARE_MEMORY, env=env) / MB, run(WORKER_MEMORY, env=env) / MB
    detail = f"{worker:.1f} MB against {bare:.1f} MB, with 32 envs"
    return row(
        f"a worker over a bare Python, {env}", worker - bare, WORKER_TARGET_MB, " MB", detail
    )


def rollout_memory(env: str, calls: int) -> list[str]:
    ratio = run(ROLLOUT_MEMORY, env=env, calls=calls)
    detail = f"{calls} kept, of 128 steps of 64 envs"
    return row(f"a Rollout over its columns, {env}", ratio, ROLLOUT_TARGET, "x", detail)


def start_up(name: str, before: str, rounds: int) -> list[str]:
    times = [(run(BARE_START), run(POOL_START, before=before)) for _ in range(rounds)]
    bare, pool = map(median, zip(*times, strict=True))
    detail = f"{pool * 1e3:.0f} ms against {bare * 1e3:.0f} ms to import Gymnasium and build an env"
    return row(name, pool / bare, START_TARGET, "x", detail)


def main(*, rounds: Annotated[int, Parameter(validator=Number(gt=0))] = 7) -> None:
    """Measure memory and start-up. Times are medians of `rounds` interleaved runs."""
    rows = [
        worker_memory("cartpole"),
        worker_memory("image"),
        row(
            "a worker with large frames",
            run(LARGE_FRAMES_MEMORY) / MB,
            LARGE_FRAMES_TARGET_MB,
            " MB",
            "the median, with 2 envs of 20 MB frames that take 140 MB themselves",
        ),
        rollout_memory("cartpole", calls=40),
        rollout_memory("image", calls=4),
        start_up(
            "first batch, Gymnasium imported", "import gymnasium, rollout; rollout.Pool", rounds
        ),
        start_up("first batch, from `Pool(...)`", "import rollout; rollout.Pool", rounds),
        start_up("first batch, from `import rollout`", "", rounds),
    ]
    print(table(["what", "measured", "target", "verdict", "detail"], rows))


if __name__ == "__main__":
    cyclopts.run(main)
