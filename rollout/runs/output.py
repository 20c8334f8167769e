"""Passes a run's chunks to its dataset."""

import time
from typing import Any

from rollout._data.snapshots import form
from rollout._data.transitions import concat
from rollout.runs.chunks import AIM_BYTES, by_role, bytes_of
from rollout.runs.config import Config

_SMALL_BYTES = 1 << 20
_HOLD_SECONDS = 0.25


class Output:
    """Joins chunks that come quickly and hold little, since each write has a fixed cost.

    Without `[output]` it drops them.
    """

    def __init__(self, config: Config, resume: bool) -> None:
        self.seconds = 0.0  # for which collection has stood still
        self._writer = None
        if config.output is not None:
            from rollout.dataset import Writer

            self._writer = Writer(config.output.folder, config.as_dict(), resume)
        self._held: list[Any] = []
        self._held_bytes = 0
        self._spaces: tuple[Any, ...] = ()
        self._written_at = time.monotonic()

    @property
    def rows(self) -> int:
        return self._writer.rows if self._writer else 0

    @property
    def run_number(self) -> int:
        return self._writer.run_number if self._writer else 0

    def add(self, data: Any, *spaces: Any) -> None:
        """With the spaces as for `Writer.write`. `data` must not be changed afterwards."""
        # A game that ends before a player's first move gives an episode without rows.
        parts = by_role(data).values()
        if self._writer is None or not any(len(part) or len(part.episodes) for part in parts):
            return
        began = time.monotonic()
        size, self._spaces = bytes_of(data), spaces
        if self._held and (size > _SMALL_BYTES or _form(data) != _form(self._held[0])):
            self._write()
        self._held.append(data)
        self._held_bytes += size
        overdue = began - self._written_at > _HOLD_SECONDS
        if overdue or size > _SMALL_BYTES or self._held_bytes > AIM_BYTES:
            self._write()
        self.seconds += time.monotonic() - began

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, *error: Any) -> None:
        """Wait until everything is on disk. It may be repeated."""
        if self._writer is not None:
            try:
                self._write()
            finally:
                self._writer.__exit__(*error)

    def _write(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if self._writer and held:
            data = held[0] if len(held) == 1 else concat(held)
            self._writer.write(data, *self._spaces, copy=False)
        self._written_at = time.monotonic()


def _form(data: Any) -> Any:
    """Chunks can be joined without loss if this is equal."""
    return [
        (
            role,
            form((part.extras, part.infos)),
            [column.dtype for column in (part.reward, *part.infos.values())],
            part.tails.state is None,
        )
        for role, part in by_role(data).items()
        if len(part)
    ]
