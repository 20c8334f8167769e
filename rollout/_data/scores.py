"""Scores: what a monitor inside an env's wrappers reported for a whole game."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollout._codec.values import load, pick
from rollout._data.batch import Infos


def scores_of(returns: np.ndarray, infos: Infos, monitored: np.ndarray | None) -> np.ndarray:
    """For lives with these final infos. If `monitored` is not known, any report implies it."""
    reports = list(_reports(infos, monitored))
    scores = returns.astype(float)
    scores[bool(reports) if monitored is None else monitored] = np.nan
    for row, report in reports:
        score = np.asarray(report["r"], float)
        if score.size == scores[row].size:  # else a wrapper has made one reward of several
            scores[row] = score.reshape(scores[row].shape)
    return scores


def games_of(episodes: Any) -> tuple[np.ndarray, np.ndarray]:
    """The score and length of each game that ended, for reports. A vector's parts are added up."""
    scores, lengths = episodes.scores.sum(tuple(range(1, episodes.scores.ndim))), episodes.lengths
    lengths, scored = lengths.copy(), ~is_unscored(episodes)
    for row, report in _reports(episodes.infos, None):
        lengths[row] = np.ravel(report["l"])[0]
    return scores[scored], lengths[scored]


def is_unscored(episodes: Any) -> np.ndarray:
    """Which lives ended without a score. A NaN that the rewards brought is a score."""
    unscored = np.isnan(episodes.scores) & ~np.isnan(episodes.returns)
    return unscored.any(tuple(range(1, unscored.ndim)))


def _reports(infos: Infos, monitored: np.ndarray | None) -> Iterator[tuple[int, Any]]:
    for row, blob in enumerate(infos.blobs):
        if not blob:
            continue
        try:
            found = pick([blob], "episode", None)
            if monitored is not None and monitored[row] and not _is_report(found[0]):
                found = list(load(blob).values())  # it may have another `stats_key`
        except Exception:  # an info that cannot be unpickled fails only those who ask for it
            continue
        if report := next(filter(_is_report, found), None):
            yield row, report


def _is_report(value: Any) -> bool:
    return isinstance(value, Mapping) and "r" in value and "l" in value
