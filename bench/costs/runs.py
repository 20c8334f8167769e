"""`rollout collect` and its datasets on many sizes: `python -m bench.costs.runs [row ...]`."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import cyclopts
from gymnasium.spaces import Discrete

import rollout
from bench.compare.process import ENVIRONMENT, ROOT, ContenderProcess
from bench.compare.report import NOTHING, per_second, table
from bench.compare.spec import Workload
from bench.compare.workloads import LIMIT

LIMIT_SECONDS = 0.2
HEADER = [
    *("row", "limit", "no output", "of limit", "writing", "of no output", "reading"),
    *("as episodes", "bytes a step", "peak MB", "at 10x length"),
]


class Row(NamedTuple):
    env: str
    num_envs: int
    steps: int
    actions: int = 2
    policy: str | None = None
    also_longer: bool = False


CARTPOLE = "bench.envs:cartpole"
ROWS = {
    "cartpole-1": Row(CARTPOLE, 1, 25_000),
    "cartpole-8": Row(CARTPOLE, 8, 100_000),
    "cartpole-64": Row(CARTPOLE, 64, 250_000, also_longer=True),
    "cartpole-1024": Row(CARTPOLE, 1024, 150_000),
    "cartpole-4096": Row(CARTPOLE, 4096, 150_000),
    "own-policy-64": Row(CARTPOLE, 64, 150_000, policy="bench.costs.run_parts:coin"),
    "pong-8": Row("bench.envs:pong", 8, 3000, actions=6, also_longer=True),
    "tiny-64": Row("bench.costs.run_parts:tiny", 64, 500_000),
    "huge-8": Row("bench.costs.run_parts:huge", 8, 48),
}


def collect(row: Row, steps: int, output: str | None = None) -> tuple[float, int]:
    """Run the command. Returns its steps per second, and the peak bytes of its largest process."""
    settings = {"env.factory": row.env, "pool.num_envs": row.num_envs, "policy.factory": row.policy}
    settings |= {"collect.total_steps": steps} | ({"output.path": output} if output else {})
    command = [sys.executable, "-m", "rollout", "collect", "examples/cartpole.toml", "--json"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, text=True, **pipes) as process:
        log, summary = process.stderr.read(), process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log)
    return json.loads(summary)["steps_per_second"], usage.ru_maxrss * 1024


def read(path: str, as_episodes: bool) -> float:
    """Steps per second."""
    dataset, start = rollout.load(path), time.perf_counter()
    parts = dataset.episodes(partial=True) if as_episodes else dataset
    return sum(map(len, parts)) / (time.perf_counter() - start)


def measure(row: Row, rounds: int, steps: int, reader: Executor) -> list[str]:
    found: dict[str, list[float]] = defaultdict(list)

    def limit() -> dict[str, float]:
        sample = bare.measure(LIMIT_SECONDS)
        return {"limit": sample.steps / sample.seconds}

    def plain() -> dict[str, float]:
        return {"plain": collect(row, steps)[0]}

    def writing() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as path:
            rate, peak = collect(row, steps, path)
            figures = {"writing": rate, "peak": peak}
            figures["reading"] = reader.submit(read, path, False).result()
            if "episodes" not in found:  # only once, since it can be slow
                figures["episodes"] = reader.submit(read, path, True).result()
            size = sum(file.stat().st_size for file in Path(path).rglob("*.arrow"))
            return figures | {"bytes": size / len(rollout.load(path))}

    make_env = pkgutil.resolve_name(row.env)
    workload = Workload(row.env, make_env, row.num_envs, Discrete(row.actions), [], [])
    with closing(ContenderProcess(workload, LIMIT)) as bare:
        bare.wait_until_ready()
        for turn in range(rounds):
            for contender in (limit, plain, writing)[:: -1 if turn % 2 else 1]:
                for key, figure in contender().items():
                    found[key].append(figure)
    longer = NOTHING
    if row.also_longer:
        with tempfile.TemporaryDirectory() as path:
            longer = f"{collect(row, 10 * steps, path)[1] / 1e6:.0f}"
    mid = {key: median(figures) for key, figures in found.items()}
    return [
        *(per_second(mid["limit"]), per_second(mid["plain"]), f"{mid['plain'] / mid['limit']:.1%}"),
        *(per_second(mid["writing"]), f"{mid['writing'] / mid['plain']:.1%}"),
        *(per_second(mid["reading"]), per_second(mid["episodes"])),
        *(f"{mid['bytes']:,.0f}", f"{mid['peak'] / 1e6:.0f}", longer),
    ]


def main(*names: Literal[tuple(ROWS)], rounds: int = 3, length: float = 1.0) -> None:
    """Print steps per second as medians of interleaved rounds, for the named rows or all.

    Parameters
    ----------
    length
        Multiplies the steps of each run.
    """
    # A child's peak memory counts its parent's, so the datasets are read elsewhere.
    with ProcessPoolExecutor(1) as reader:
        rows = [
            [name, *measure(ROWS[name], rounds, int(ROWS[name].steps * length), reader)]
            for name in names or ROWS
        ]
    print(table(HEADER, rows))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as on Ctrl-C.
    cyclopts.run(main)
