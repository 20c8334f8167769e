"""Counts whole episodes, with a quota per env so that short ones do not crowd out long ones."""

from collections import defaultdict
from typing import Any

import numpy as np

from rollout._books import Book
from rollout.batch import Batch, Infos
from rollout.transitions import Episodes

_DTYPES = (np.int64, np.int64, np.int64, np.float64, np.int64, bool)


class Evaluation:
    def __init__(self, books: dict[int, Book], episodes: int) -> None:
        self._books = books
        share, extra = divmod(episodes, len(books))
        self._wanted = {env_id: share + (at < extra) for at, env_id in enumerate(books)}
        self._counted = dict.fromkeys(books, 0)
        self._under_way: dict[int, list[Any]] = defaultdict(list)  # lives that ended, by env
        self._lives: list[Any] = []
        for env_id in books:
            self._hold_if_done(env_id)

    def add(self, batches: dict[Any, Batch]) -> bool:
        """Note the lives that ended. True if that completes an env's quota."""
        over = set()
        for role, batch in batches.items():
            ends = batch.outcomes
            for row in np.flatnonzero(ends.terminated | ends.truncated):
                env_id = int(ends.env_id[row])
                columns = (
                    ends.env_id,
                    ends.agent,
                    ends.life,
                    ends.returns,
                    ends.step,
                    ends.terminated,
                )
                entry = *(column[row] for column in columns), ends.infos.blobs[row]
                self._under_way[env_id].append((self._counted[env_id], env_id, role, entry))
                if ends.episode_over[row]:
                    over.add(env_id)
        for env_id in over:
            lives = self._under_way.pop(env_id)
            if self._counted[env_id] < self._wanted[env_id]:  # a host's envs go on past theirs
                self._counted[env_id] += 1
                self._lives += lives
        for batch in batches.values():
            for env_id, _ in batch.cut:  # a restart: the rest of that episode never comes
                self._under_way.pop(env_id, None)
        return sum(map(self._hold_if_done, over)) > 0

    def episodes(self, role: Any) -> Episodes:
        lives = sorted(self._lives, key=lambda life: life[:2])
        entries = [entry for _, _, name, entry in lives if name == role]
        columns: list[Any] = [
            np.array([entry[at] for entry in entries], dtype) for at, dtype in enumerate(_DTYPES)
        ]
        return Episodes(*columns, Infos([entry[-1] for entry in entries]))  # type: ignore[call-arg]

    def release(self) -> None:
        for book in self._books.values():
            book.held = False

    def _hold_if_done(self, env_id: int) -> bool:
        book = self._books[env_id]
        book.held = all(self._counted[each] >= self._wanted[each] for each in book.env_ids)
        return book.held
