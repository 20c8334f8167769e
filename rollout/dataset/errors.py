"""What reading and writing datasets raises."""

from pathlib import Path

from rollout.errors import RolloutError


class DatasetError(RolloutError):
    """A dataset cannot be opened, written or exported."""


class DamagedFile(DatasetError):
    """The file at `path` is missing, or is not what was written."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} {self.args[1]}"


class DatasetWarning(RuntimeWarning):
    """A value was stored as a `StandIn`, or damaged data was skipped on request."""
