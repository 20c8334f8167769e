"""A picture of a dataset's returns and lengths, in the order in which the episodes ended."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rollout._data.scores import games_of
from rollout.cli.streams import printable
from rollout.dataset import Dataset, DatasetError

BINS = 200


def draw(dataset: Dataset, path: Path) -> None:
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # names are plain text
        figure = Figure(figsize=(9, 6), layout="constrained")
        formats = figure.canvas.get_supported_filetypes()
        if path.suffix[1:].lower() not in formats:
            raise DatasetError(f"expected a picture's name, such as returns.png, found {path}")
        _fill(figure, dataset)
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise DatasetError(f"cannot write {path}: {error.strerror}") from error


def binned(dataset: Dataset, role: str | None) -> tuple[np.ndarray, ...]:
    """The middle episode of each bin, then means, minima and maxima as [bin, (return, length)]."""
    count = sum(len(games_of(episodes)[0]) for episodes in dataset.results(role))
    bins = min(count, BINS)
    sizes, totals = np.zeros(bins), np.zeros((bins, 2))
    least, most = np.full((bins, 2), np.inf), np.full((bins, 2), -np.inf)
    seen = 0
    for episodes in filter(len, dataset.results(role)):
        numbers = np.column_stack(games_of(episodes))
        places = (seen + np.arange(len(numbers))) * bins // max(count, 1)
        seen += len(numbers)
        np.add.at(sizes, places, 1)
        for merge, merged in ((np.add, totals), (np.fmin, least), (np.fmax, most)):
            merge.at(merged, places, numbers)
    return sizes.cumsum() - (sizes - 1) / 2, totals / sizes[:, None], least, most


def _fill(figure: Figure, dataset: Dataset) -> None:
    roles = [role.name for role in dataset.manifest.roles]
    curves = {role: curve for role in roles if len((curve := binned(dataset, role))[0])}
    if not curves:
        raise DatasetError(f"no episode in {dataset.path} has ended, so there is nothing to plot")
    top, bottom = figure.subplots(2, sharex=True)
    for column, (axes, label) in enumerate(((top, "return"), (bottom, "length in steps"))):
        for middle, mean, least, most in curves.values():
            (line,) = axes.plot(middle, mean[:, column], marker="." if len(middle) < 50 else "")
            band = least[:, column], most[:, column]
            axes.fill_between(middle, *band, color=line.get_color(), alpha=0.18, linewidth=0)
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    if dataset.roles:
        names = [printable(str(role)) for role in curves]
        figure.legend(list(top.lines), names, loc="outside right upper", frameon=False)
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    bottom.xaxis.set_major_formatter(EngFormatter(sep=""))
    is_binned = any(middle[-1] > len(middle) for middle, *_ in curves.values())
    bottom.set_xlabel("episode" + (f" (mean and range in each of {BINS} bins)" * is_binned))
    figure.suptitle(printable(f"{dataset.path.name}: {len(dataset):,} transitions"))
