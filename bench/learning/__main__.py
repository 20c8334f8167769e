"""`python -m bench.learning run dqn`, and then `python -m bench.learning draw out.svg runs/*/`."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import cyclopts
import psutil

from bench.learning import chart
from bench.learning.logs import read_tasks

EXAMPLES = Path(__file__).parents[2] / "examples"

app = cyclopts.App(name="python -m bench.learning")


@app.command
def run(
    example: str,
    /,
    *options: Annotated[str, cyclopts.Parameter(allow_leading_hyphen=True)],
    seeds: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (1, 2, 3),
) -> None:
    """Run an example on one seed after another, and print each result with its CPU time.

    Args:
        example: The name of a file in examples/, without ".py".
        options: Passed to the example, such as `--env Hopper-v5 --runs logs`.
    """
    for seed in seeds:
        command = [sys.executable, EXAMPLES / f"{example}.py", "--seed", str(seed), *options]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            output, seconds = _finish(process)
        if process.returncode:
            raise SystemExit(f"{example} failed on seed {seed}")
        result = output.splitlines()[-1]
        print(f"{example}, seed {seed}, {seconds:.0f} CPU-seconds: {result}", flush=True)


@app.command
def draw(out: Path, /, *folders: cyclopts.types.ExistingDirectory) -> None:
    """Draw the curves of finished runs, and print their results.

    Args:
        out: Its suffix sets the format.
        folders: Each is named <task>-<seed>. A task gets a panel, in the order given.
    """
    tasks = read_tasks(folders)
    for task, runs in tasks.items():
        for each in runs:
            print(
                f"{task}, seed {each.seed}: {each.steps[-1]:,} steps, {each.measure} "
                f"{each.late_mean:.5g} in the last tenth and {each.evaluation:.5g} in evaluation"
            )
    chart.save(tasks, out)


def _finish(process: psutil.Popen) -> tuple[str, float]:
    """Its output, and its CPU time with that of its workers, which `getrusage` would leave out."""
    seconds: dict[psutil.Process, float] = {}
    while True:
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                seconds[each] = sum(each.cpu_times()[:2])
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.25)[0], sum(seconds.values())


if __name__ == "__main__":
    app()
