"""`rollout inspect`."""

import json
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from rollout._data.scores import games_of, is_unscored
from rollout.cli.extras import needing
from rollout.cli.streams import printable, say
from rollout.dataset import Dataset, DatasetError, DatasetWarning, load, manifest
from rollout.dataset.manifest import Role


def inspect(directory: Path, /, *, plot: Path | None = None) -> None:
    """Summarise a dataset, and check every file against its checksum.

    Args:
        directory: The dataset's folder.
        plot: Also draw the episodes' returns and lengths in this file (.png, .svg or .pdf).
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DatasetWarning)  # `verify` names each file once
        dataset = load(directory, skip_damaged=True)
        say(*_summarise(dataset))
    if damage := dataset.verify():
        raise DatasetError("\n".join(printable(str(each)) for each in damage))
    say("Every file matches its checksum.")
    if plot is not None:
        with needing("plot"):
            from rollout.cli.plot import draw

            draw(dataset, Path(plot))
        say(f"Drew {plot}.")


@dataclass
class Spread:
    """Of a stream of numbers that may be too long to hold."""

    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, numbers: np.ndarray) -> None:
        self.count += len(numbers)
        self.total += numbers.sum()
        self.least = np.min(numbers.astype(float), initial=self.least)
        self.most = np.max(numbers.astype(float), initial=self.most)

    def __str__(self) -> str:
        return f"mean {self.total / self.count:.6g}, min {self.least:.6g}, max {self.most:.6g}"


def _summarise(dataset: Dataset) -> list[str]:
    contents = dataset.manifest
    files = [file for part in contents.parts for file in part.files]
    lines = [
        ("dataset", f"{dataset.path} (format version {manifest.version(dataset.path)})"),
        ("transitions", f"{len(dataset):,}"),
        ("size", f"{decimal(sum(file.size for file in files))} in {len(files):,} Arrow files"),
        ("config", json.dumps(contents.runs[0].config, ensure_ascii=False)),
    ]
    for number, run in enumerate(contents.runs):
        parts = [part for part in contents.parts if part.run == number]
        state = "" if all(part.finished for part in parts) else ", still running or cut short"
        rows = sum(part.rows for part in parts)
        lines.append((f"run {number}", f"started {run.started}, {rows:,} transitions{state}"))
    for role in contents.roles:
        lines += _role_lines(dataset, role)
    return [f"{label:<14}{text}" for label, text in lines]


def _role_lines(dataset: Dataset, role: Role) -> list[tuple[str, str]]:
    returns, lengths, terminated = Spread(), Spread(), 0
    for episodes in dataset.results(role.name):
        scores, steps = games_of(episodes)
        returns.add(scores)
        lengths.add(steps)
        terminated += int(episodes.terminated[~is_unscored(episodes)].sum())
    spaces = {"observations": dataset.observation_space, "actions": dataset.action_space}
    if role.state_space is not None:
        spaces["global state"] = dataset.state_space
    lines = [
        (label, " ".join(str(space if role.name is None else space[role.name]).split()))
        for label, space in spaces.items()
    ]
    ends = f"{terminated:,} terminated, {returns.count - terminated:,} truncated"
    lines.append(("episodes", f"{returns.count:,} ({ends})"))
    if returns.count:
        lines += [("return", str(returns)), ("length", str(lengths))]
    if role.name is None:
        return lines
    heading = ("role", f"{role.name}: {role.rows:,} transitions")
    return [heading, *((f" {label}", text) for label, text in lines)]
