"""Puts lives back together from the rollouts that each hold a stretch of them."""

from collections.abc import Iterable, Iterator
from operator import itemgetter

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
    """Each run of linked rows. None of them keeps `data` alive."""
    order = np.lexsort((data.step, data.life))
    breaks = np.flatnonzero(data.next_row[order[:-1]] != order[1:]) + 1
    # A selection would search all of `data` for its tail and episode, and there are thousands.
    tail_of = np.cumsum(data.next_row < 0) - 1
    finals = zip(data.episodes.life.tolist(), data.episodes.lengths.tolist(), strict=True)
    episode_of = {final: [at] for at, final in enumerate(finals)}
    for rows in sorted(np.split(order, breaks) if len(data) else [], key=itemgetter(-1)):
        piece, last = data[rows], rows[-1]
        if data.next_row[last] < 0:
            ended = episode_of.get((data.life[last], data.step[last] + 1), [])
            piece.ends = data.tails[[tail_of[last]]], data.episodes[ended]
        else:  # `data` is a selection that holds some row twice
            piece.ends = piece.tails, piece.episodes
        yield piece


def _joined(pieces: list[Rollout]) -> Rollout:
    return pieces[0] if len(pieces) == 1 else concat(pieces)
