"""Learning curves: a panel for each task, and a line for each seed."""

from math import ceil
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bench.learning.logs import Run

COLUMNS = 4
POINTS = 40  # of a line; each is the mean of its share of the log
STYLE = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fixed",  # so that the same logs give the same ids
}


def save(tasks: dict[str, list[Run]], out: Path) -> None:
    rows = ceil(len(tasks) / COLUMNS)
    columns = ceil(len(tasks) / rows)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(2.6 * columns, 2.1 * rows), layout="constrained")
        for place, (task, runs) in enumerate(tasks.items(), 1):
            _draw_task(figure.add_subplot(rows, columns, place), task, runs)
        figure.savefig(out, dpi=110)


def _draw_task(axes: Axes, task: str, runs: list[Run]) -> None:
    for run in runs:
        parts = np.array_split(np.c_[run.steps, run.values], min(POINTS, len(run.steps)))
        axes.plot(*np.transpose([part.mean(0) for part in parts]), color="#1769c2", lw=1, alpha=0.7)
    axes.set_title(task, loc="left", weight="bold")
    axes.set(xlabel="steps", ylabel=runs[0].measure, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(nbins=4)
    axes.spines[["top", "right"]].set_visible(False)
