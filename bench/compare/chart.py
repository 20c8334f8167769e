"""Results as a chart: `python -m bench.compare.chart results.json out.svg`.

Bars are shares of the limit. In training, which has no limit, they are multiples of the best peer.
"""

from math import ceil
from pathlib import Path

import cyclopts
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bench.compare.report import method, per_second
from bench.compare.results import Entry, Race, Results
from bench.compare.spec import BEST_PEER

COLUMNS = 3
INCHES_PER_BAR = 0.21
BARS_PER_HEADING = 3.4
INK = "#333333"
COLOURS = {"rollout": "#1769c2", "peer": "#8b939c", "reference": "#e3b778"}
LEGEND = {"rollout": "rollout", "peer": "peers", "reference": "for reference"}
TITLES = {
    "limit": "Speed as a share of the limit: the same envs in bare loops on every core",
    BEST_PEER: "PPO training speed, in steps per second and as a multiple of the best peer",
}


def draw_race(axes: Axes, race: Race, slots: int, against: str) -> None:
    unit = _rate(race, against)
    entries = sorted(_bars(race), key=lambda entry: 0 if entry.error else -entry.rate)
    for row, entry in enumerate(entries):
        label, end = "failed", 0.0
        if entry.error is None:
            label, end = per_second(entry.rate), max(entry.rates) / unit
            if against == BEST_PEER and entry.role == "rollout":
                label += f", {entry.rate / unit:.2f}x"
            axes.barh(row, entry.rate / unit, height=0.72, color=COLOURS[entry.role])
            axes.hlines(row, min(entry.rates) / unit, end, color=INK, linewidth=1)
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
    title = race.title or race.workload
    longest = max(max(entry.rates) for entry in race.finishers) / unit
    if against == BEST_PEER:
        axes.set_xlim(0, longest * 1.45)
        axes.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter="{x:g}x")
    else:
        title += f" (limit {per_second(unit)})"
        axes.set(xlim=(0, longest * 1.15), xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(title, loc="left", weight="bold")
    axes.set_ylim(slots - 0.4, -0.6)
    axes.set_yticks(range(len(entries)), [entry.name for entry in entries])
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Results) -> Figure:
    races = results.races
    against = "limit" if any(race.find("limit") for race in races) else BEST_PEER
    columns = min(COLUMNS, len(races))
    rows = [races[row * columns :][:columns] for row in range(ceil(len(races) / columns))]
    slots = [max(1, *(len(_bars(race)) for race in row)) for row in rows]
    height = INCHES_PER_BAR * (sum(slots) + BARS_PER_HEADING * len(rows)) + 0.9
    figure = Figure(figsize=(4 * COLUMNS, height), layout="constrained")
    grid = figure.add_gridspec(len(rows), columns, height_ratios=slots)
    for index, race in enumerate(races):
        row, column = divmod(index, columns)
        draw_race(figure.add_subplot(grid[row, column]), race, slots[row], against)
    figure.legend(
        handles=[Patch(color=COLOURS[role], label=label) for role, label in LEGEND.items()],
        loc="outside upper center",
        ncols=len(LEGEND),
        frameon=False,
        title=TITLES[against],
        title_fontproperties={"size": 12, "weight": "bold"},
    )
    figure.supxlabel(f"{method(results)} Lines span the slowest and fastest round.", size=8)
    return figure


def _bars(race: Race) -> list[Entry]:
    return [each for each in race.entries if each.role != "limit" and (each.rates or each.error)]


def _rate(race: Race, name: str) -> float:
    entry = race.find(name)
    if entry is None:
        raise SystemExit(f"The chart needs the {name}, and {race.workload} has no figure for it.")
    return entry.rate


def main(file: Path, out: Path, /) -> None:
    """Draw a file that `bench.compare --json` wrote. The name of `out` sets the format."""
    style = {"font.size": 8.5, "axes.titlesize": 9.5, "text.parse_math": False}
    with matplotlib.rc_context(style):
        draw(Results.load(file)).savefig(out, dpi=110)


if __name__ == "__main__":
    cyclopts.run(main)
