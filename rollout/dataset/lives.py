"""Puts lives back together from the rollouts that each hold a stretch of them."""

from collections.abc import Iterable, Iterator

import numpy as np

from rollout.transitions import Rollout, concat


def lives(rollouts: Iterable[Rollout]) -> Iterator[Rollout]:
    """Each unbroken stretch of a life, as it ends. Only those under way are held in memory."""
    under_way: dict[int, list[Rollout]] = {}
    for data in rollouts:
        for piece in _stretches(data):
            life = int(piece.life[0])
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
    order = np.lexsort((data.step, data.life))
    breaks = (np.diff(data.life[order]) != 0) | (np.diff(data.step[order]) != 1)
    groups = np.split(order, np.flatnonzero(breaks) + 1) if len(data) else []
    for rows in sorted(groups, key=lambda rows: rows[-1]):
        piece = data[rows]
        piece.ends = piece.tails, piece.episodes  # so that it does not keep `data` alive
        yield piece


def _joined(pieces: list[Rollout]) -> Rollout:
    return pieces[0] if len(pieces) == 1 else concat(pieces)
