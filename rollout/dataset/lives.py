"""Turns a run's rollouts into a `Rollout` per life.

With many envs, nearly every life spans several rollouts, and a `concat` for each would take most of
the time. So short lives are joined in bulk first, and only what remains is joined one by one.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rollout import _tree as tree
from rollout._data.batch import Infos
from rollout._data.episodes import Columns
from rollout._data.transitions import _BESIDE_OBS, Rollout, concat

C = TypeVar("C", bound=Columns)

PIECE_BYTES = 1 << 18  # from here on, copying a life again costs more than joining it by itself


class Stored(NamedTuple):
    data: Rollout
    schemas: Any  # equal for rollouts that join without a change of type
    row_bytes: float


class _Piece(NamedTuple):
    data: Rollout
    start: int  # the steps that its env had made in the run when `t` was 0


def lives(rollouts: Iterable[Stored]) -> Iterator[Rollout]:
    """Each unbroken stretch of a life, as it ends. Only those under way are held in memory.

    Its `t` counts from the start of the rollout in which it begins.
    """
    under_way: dict[tuple[int, int], list[_Piece]] = {}
    for piece in _pieces(rollouts):
        data = piece.data
        life = int(data.tails.origin[0]), int(data.life[0])
        pieces = under_way.pop(life, [])
        if pieces and pieces[-1].data.step[-1] + 1 != data.step[0]:
            yield _joined(pieces)
            pieces = []
        pieces.append(piece)
        if data.terminated[-1] or data.truncated[-1]:
            yield _joined(pieces)
        else:
            under_way[life] = pieces
    yield from map(_joined, under_way.values())


def _joined(pieces: list[_Piece]) -> Rollout:
    first, zero = pieces[0]
    if len(pieces) == 1:
        return first
    t = np.concatenate([data.t + start - zero for data, start in pieces])
    return _in_order([data for data, _ in pieces])._with_clock(first.clock, t, first.moves)


def _in_order(parts: list[Rollout]) -> Rollout:
    """Joined without sorting. Its `t` is the row's number."""
    bounds = pairwise(np.cumsum([0, *map(len, parts)]))
    pairs = zip(parts, bounds, strict=True)
    return concat([part._with_clock(0, np.arange(*rows), {}) for part, rows in pairs])


class _StepCounts:
    """The steps of each env so far. A player's rows do not tell, as it may sit out a rollout."""

    def __init__(self) -> None:
        self._clock: int | None = None
        self._envs = self._starts = self._reached = np.zeros(0, np.int64)

    def add(self, data: Rollout) -> np.ndarray:
        """Returns for each row those of its env when `t` was 0."""
        envs = np.append(data.env_id, np.fromiter(data.moves, np.int64))
        made = np.append(data.t + 1, np.fromiter(data.moves.values(), np.int64))
        new = np.unique(envs[~np.isin(envs, self._envs)])
        places = self._envs.searchsorted(new)
        self._envs = np.insert(self._envs, places, new)
        self._reached = np.insert(self._reached, places, 0)
        same_clock, self._clock = data.clock == self._clock, data.clock
        self._starts = np.insert(self._starts, places, 0) if same_clock else self._reached.copy()
        index = self._envs.searchsorted(envs)
        np.maximum.at(self._reached, index, self._starts[index] + made)
        return self._starts[index[: len(data)]]


def _pieces(rollouts: Iterable[Stored]) -> Iterator[_Piece]:
    windows: list[_Window] = []
    counts, schemas, unread = _StepCounts(), None, 0
    for stored in rollouts:
        starts = counts.add(stored.data)
        if not len(stored.data):
            continue
        if stored.schemas != schemas:
            yield from _drained(windows, 0)
            schemas, unread = stored.schemas, 0
        windows.append(_Window.of(stored.data, starts))
        unread -= len(stored.data)
        if unread <= 0:
            yield from _drained(windows, PIECE_BYTES / stored.row_bytes)
            # Reading more rows than are held, before the next join, keeps the copying linear.
            unread = 2 * sum(len(window.data) for window in windows)
    yield from _drained(windows, 0)


def _drained(windows: list["_Window"], keep_below: float) -> Iterator[_Piece]:
    """Their pieces. Those of lives under way that have fewer rows than this stay in `windows`."""
    joined, windows[:] = _Window.join(windows), []
    for window in joined:
        data = window.data
        tail = data.successors.tail
        kept = _under_way(data) & (np.bincount(tail) < keep_below) & (len(joined) == 1)
        yield from window.pieces(np.flatnonzero(~kept))
        if kept.any():
            windows.append(window.select(np.flatnonzero(kept[tail])))


def _under_way(data: Rollout) -> np.ndarray:
    """For each tail, whether its life has neither ended there nor gone on after a gap."""
    last = np.flatnonzero(data.next_row < 0)
    going = ~np.logical_or(data.terminated[last], data.truncated[last])
    life, origin = data.life[last], data.tails.origin
    order = np.lexsort((life, origin))
    going[order[:-1]] &= (np.diff(life[order]) != 0) | (np.diff(origin[order]) != 0)
    return going


def _shared_links(next_row: np.ndarray) -> np.ndarray:
    """The rows whose next row is that of another too, which happens if a step is stored twice."""
    return np.flatnonzero((next_row >= 0) & (np.bincount(next_row + 1)[next_row + 1] > 1))


@dataclass
class _Window:
    """Rows in the order of the files, each with the `t` that it was stored with."""

    data: Rollout
    starts: np.ndarray  # for each row, as in `_Piece`
    clocks: np.ndarray  # for each row, the clock and moves of the rollout that it was stored in

    @classmethod
    def of(cls, data: Rollout, starts: np.ndarray) -> "_Window":
        data.next_row[_shared_links(data.next_row)] = -1
        data = data._with_current_ends()
        return cls(data, starts, tree.objects([(data.clock, data.moves)]).repeat(len(data)))

    @classmethod
    def join(cls, windows: list["_Window"]) -> list["_Window"]:
        """As one, unless steps are stored twice or out of order, which makes links ambiguous."""
        if len(windows) < 2:
            return list(windows)
        data = _in_order([window.data for window in windows])
        leads_back = (data.next_row >= 0) & (data.next_row < data.t)
        if leads_back.any() or len(_shared_links(data.next_row)):
            return list(windows)
        data.t = np.concatenate([window.data.t for window in windows])
        starts = np.concatenate([window.starts for window in windows])
        return [cls(data, starts, np.concatenate([window.clocks for window in windows]))]

    def select(self, rows: np.ndarray) -> "_Window":
        return _Window(self.data[rows], self.starts[rows], self.clocks[rows])

    def pieces(self, tails: np.ndarray) -> Iterator[_Piece]:
        """The rows that lead to each of these tails. `t` counts as in the first one's rollout."""
        data, tail = self.data, self.data.successors.tail
        order = np.lexsort((data.step, tail))
        bounds = np.append(0, np.bincount(tail).cumsum())
        starts = self.starts[order[bounds[:-1]]]
        t = data.t + self.starts - starts[tail]
        next_row = np.empty(len(data), data.next_row.dtype)
        next_row[order] = np.arange(1, len(data) + 1) - bounds[tail[order]]
        next_row[data.next_row < 0] = -1
        columns = {name: getattr(data, name) for name in ("obs", *_BESIDE_OBS)}
        columns |= {"t": t, "next_row": next_row}
        episodes = data._episodes_of(order[bounds[1:] - 1]).tolist()
        is_edited, places = bool(data._underivable()), bounds.tolist()
        for number in tails.tolist():
            rows = order[places[number] : places[number + 1]]
            clock, moves = self.clocks[rows[0]]
            if is_edited:
                yield _Piece(data[rows]._with_clock(clock, t[rows], moves), starts[number])
                continue
            piece = Rollout(  # as `data[rows]`, without finding out what is known here
                **{name: _select(column, rows) for name, column in columns.items()},
                ends=(_entry(data.tails, number), _entry(data.episodes, episodes[number])),
                clock=clock,
                containers=data.containers,
                moves=moves,
                global_states=data.global_states and data.global_states[rows],
            )
            yield _Piece(piece, starts[number])


def _entry(table: C, number: int) -> C:
    """A table of that one entry, or of none for -1."""
    rows = np.arange(max(number, 0), number + 1)
    entry = object.__new__(type(table))
    vars(entry).update({name: _select(column, rows) for name, column in vars(table).items()})
    return entry


def _select(column: Any, rows: np.ndarray) -> Any:
    if type(column) is np.ndarray and not column.dtype.hasobject:
        return column.take(rows, 0)
    if type(column) is dict:
        return {key: _select(part, rows) for key, part in column.items()}
    if isinstance(column, Infos):
        return Infos([column.blobs[row] for row in rows.tolist()])
    return None if column is None else tree.select(column, rows)
