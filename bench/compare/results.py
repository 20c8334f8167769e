"""What a comparison measured, as it is kept in a JSON file."""

from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from bench.compare.spec import BEST_PEER, Target


class Entry(msgspec.Struct):
    """One contender on one workload."""

    name: str
    role: str
    settings: dict[str, Any]
    rates: list[float] = []  # Steps per second, one per round.
    stalls: int = 0
    disturbed_rounds: int = 0
    error: str | None = None
    note: str = ""

    @property
    def rate(self) -> float:
        return median(self.rates)


class Race(msgspec.Struct):
    """All contenders on one workload."""

    workload: str
    targets: list[Target]
    entries: list[Entry]
    title: str = ""

    @property
    def finishers(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.error is None and entry.rates]

    def find(self, name: str) -> Entry | None:
        """The finisher of that name, or for BEST_PEER the fastest peer."""
        matches = [
            entry
            for entry in self.finishers
            if entry.name == name or (name == BEST_PEER and entry.role == "peer")
        ]
        return max(matches, key=lambda entry: entry.rate, default=None)

    def ratio(self, name: str, against: str) -> float | None:
        top, bottom = self.find(name), self.find(against)
        return top.rate / bottom.rate if top and bottom else None


class Results(msgspec.Struct):
    machine: str
    versions: dict[str, str]
    rounds: int
    seconds: float
    races: list[Race] = []

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        return msgspec.json.decode(path.read_bytes(), type=cls)
