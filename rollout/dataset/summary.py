"""What `rollout inspect` prints."""

import json
import math
from dataclasses import dataclass

import numpy as np
from rich.filesize import decimal

from rollout.dataset.manifest import VERSION, Role
from rollout.dataset.reader import Dataset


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


def summarise(dataset: Dataset) -> str:
    contents = dataset.manifest
    files = [file for part in contents.parts for file in part.files]
    lines = [
        ("dataset", f"{dataset.path} (format version {VERSION})"),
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
    return "\n".join(printable(f"{label:<14}{text}") for label, text in lines)


def printable(text: str) -> str:
    """With control characters spelt out, so that a dataset's text cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _role_lines(dataset: Dataset, role: Role) -> list[tuple[str, str]]:
    returns, lengths, terminated = Spread(), Spread(), 0
    for episodes in dataset.results(role.name):
        returns.add(episodes.returns)
        lengths.add(episodes.lengths)
        terminated += int(episodes.terminated.sum())
    spaces = {"observations": dataset.observation_space, "actions": dataset.action_space}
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
