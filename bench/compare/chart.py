"""Results as a chart: `python -m bench.compare.chart results.json out.svg`."""

from math import ceil
from pathlib import Path

import cyclopts
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from bench.compare.report import method, per_second
from bench.compare.results import Race, Results

COLUMNS = 3
INCHES_PER_BAR = 0.21
BARS_PER_HEADING = 3.4
INK = "#333333"
COLOURS = {"rollout": "#1769c2", "peer": "#8b939c", "reference": "#e3b778"}
LEGEND = {"rollout": "rollout", "peer": "peers", "reference": "for reference"}


def draw_race(axes: Axes, race: Race, slots: int) -> None:
    limit = _limit(race)
    entries = sorted(
        (entry for entry in race.entries if entry.role != "limit"),
        key=lambda entry: 0 if entry.error else -entry.rate,
    )
    for row, entry in enumerate(entries):
        label, end = "failed", 0.0
        if entry.error is None:
            label, end = per_second(entry.rate), max(entry.rates) / limit
            axes.barh(row, entry.rate / limit, height=0.72, color=COLOURS[entry.role])
            axes.hlines(row, min(entry.rates) / limit, end, color=INK, linewidth=1)
        axes.annotate(
            label,
            (end, row),
            xytext=(3, 0),
            textcoords="offset points",
            va="center",
            weight="bold" if entry.role == "rollout" else "normal",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
        )
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=":", zorder=0)
    axes.set_title(f"{race.workload} (limit {per_second(limit)})", loc="left", weight="bold")
    longest = max(max(entry.rates) for entry in race.finishers) / limit
    axes.set(xlim=(0, longest * 1.15), ylim=(slots - 0.4, -0.6), xticks=[0, 0.5, 1])
    axes.set_yticks(range(len(entries)), [entry.name for entry in entries])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results) -> Figure:
    races = results.races
    columns = min(COLUMNS, len(races))
    rows = [races[row * columns :][:columns] for row in range(ceil(len(races) / columns))]
    slots = [max(1, *(len(race.entries) - 1 for race in row)) for row in rows]
    height = INCHES_PER_BAR * (sum(slots) + BARS_PER_HEADING * len(rows)) + 0.9
    figure = Figure(figsize=(4 * COLUMNS, height), layout="constrained")
    grid = figure.add_gridspec(len(rows), columns, height_ratios=slots)
    for index, race in enumerate(races):
        row, column = divmod(index, columns)
        draw_race(figure.add_subplot(grid[row, column]), race, slots[row])
    figure.legend(
        handles=[Patch(color=COLOURS[role], label=label) for role, label in LEGEND.items()],
        loc="outside upper center",
        ncols=len(LEGEND),
        frameon=False,
        title="Speed as a share of the limit: the same envs in bare loops on every core",
        title_fontproperties={"size": 12, "weight": "bold"},
    )
    figure.supxlabel(f"{method(results)} Lines span the slowest and fastest round.", size=8)
    return figure


def _limit(race: Race) -> float:
    limit = race.find("limit")
    if limit is None:
        raise SystemExit(f"The chart needs the limit, and {race.workload} has no figure for it.")
    return limit.rate


def main(file: Path, out: Path, /) -> None:
    """Draw a file that `bench.compare --json` wrote. The name of `out` sets the format."""
    style = {"font.size": 8.5, "axes.titlesize": 9.5, "text.parse_math": False}
    with matplotlib.rc_context(style):
        draw(Results.load(file)).savefig(out, dpi=110)


if __name__ == "__main__":
    cyclopts.run(main)
