import json
import subprocess
import sys
from dataclasses import asdict, replace
from statistics import median
from time import perf_counter
from typing import Annotated, NamedTuple

import cyclopts

from bench.compare.process import ENVIRONMENT
from examples.ppo import Settings

MODULES = {"rollout": "examples.ppo", "SB3": "bench.compare.ppo.sb3"}


class Run(NamedTuple):
    seconds: float  # from the start of the process to its end
    training_seconds: float  # of `train`, which builds the envs and compiles
    steps: int
    mean_return: float


def run(library: str, settings: Settings) -> Run:
    arguments = ["-m", "bench.compare.ppo.run", MODULES[library], json.dumps(asdict(settings))]
    start = perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True
    )
    seconds = perf_counter() - start
    if done.returncode:
        sys.exit(f"{library} failed on seed {settings.seed}:\n{done.stderr}")
    return Run(seconds, *json.loads(done.stdout.splitlines()[-1]))


def main(
    seeds: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (0, 1, 2, 3, 4),
    max_steps: int = Settings.max_steps,
) -> None:
    """Print the time and steps that each takes to reach the target, seed by seed."""
    settings = Settings(max_steps=max_steps)
    for library in MODULES:  # Brings the files into the page cache, and compiles their bytecode.
        run(library, replace(settings, max_steps=1))
    runs: dict[str, list[Run]] = {library: [] for library in MODULES}
    print("| seed | library | seconds | without imports | steps | mean return |")
    print("| --- | --- | --- | --- | --- | --- |")
    for turn, seed in enumerate(seeds):
        for library in list(MODULES)[:: -1 if turn % 2 else 1]:  # a drift then favours nobody
            runs[library].append(run(library, replace(settings, seed=seed)))
            figures = "{:.1f} | {:.1f} | {:,} | {:.1f}".format(*runs[library][-1])
            print(f"| {seed} | {library} | {figures} |", flush=True)
    print()
    medians = {}
    for library, results in runs.items():
        seconds, training_seconds, steps, returns = zip(*results, strict=True)
        medians[library] = whole, training = median(seconds), median(training_seconds)
        solved = sum(each >= settings.target_return for each in returns)
        print(
            f"{library}: {solved} of {len(seeds)} seeds reached the target; median {whole:.1f} s, "
            f"or {training:.1f} s without imports; {sum(steps) / sum(training_seconds):,.0f} steps "
            "per second, updates included"
        )
    whole, training = (ours / theirs for ours, theirs in zip(*medians.values(), strict=True))
    print(f"rollout takes {whole:.0%} of SB3's time, or {training:.0%} without imports")


if __name__ == "__main__":
    cyclopts.run(main)
