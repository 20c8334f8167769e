"""Puts lives back together from the rollouts that each hold a stretch of them."""

from collections.abc import Iterable, Iterator
from operator import itemgetter

import numpy as np

from rollout._data.transitions import Rollout, concat


def lives(rollouts: Iterable[Rollout]) -> Iterator[Rollout]:
    """Each unbroken stretch of a life, as it ends. Only those under way are held in memory."""
    under_way: dict[tuple[int, int], list[Rollout]] = {}
    for data in rollouts:
        for piece in _stretches(data):
            life = int(piece.tails.origin[0]), int(piece.life[0])
            pieces = under_way.pop(life, [])
            if pieces and pieces[-1].step[-1] + 1 != piece.step[0]:
                yield _joined(pieces)
                pieces = []
            pieces.append(piece)
            if piece.terminated[-1] or piece.truncated[-1]:
                yield _joined(pieces)
            else:
                under_way[life] = pieces
    yield from map(_joined, under_way.values())


def is_whole(life: Rollout) -> bool:
    """Whether it starts at a reset and ends by itself."""
    return life.step[0] == 0 and len(life.episodes) == 1


def _stretches(data: Rollout) -> Iterator[Rollout]:
    """Each run of linked rows."""
    order = np.lexsort((data.step, data.life, data.origin))
    breaks = np.flatnonzero(data.next_row[order[:-1]] != order[1:]) + 1
    for rows in sorted(np.split(order, breaks) if len(data) else [], key=itemgetter(-1)):
        yield data[rows]


def _joined(pieces: list[Rollout]) -> Rollout:
    return pieces[0] if len(pieces) == 1 else concat(pieces)
