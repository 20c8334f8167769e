"""Counts whole episodes, with a quota per env so that short ones do not crowd out long ones."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rollout._data.batch import Batch, Standings
from rollout._data.episodes import Episodes
from rollout._data.scores import is_unscored
from rollout._pool.pool import Pool
from rollout._protocol.seeds import Seed
from rollout._scheduler.state import EnvState


def reset_after_evaluation(pool: Pool, seed: Seed) -> None:
    """Generators that an evaluation has seeded would give the same episodes after each one."""
    pool.reset(seed=None if seed is None else pool.core.settings.seeds.spawn())


class Ended(NamedTuple):
    """A life's end."""

    role: Any
    number: int  # among those of its role
    mid_game: bool
    unscored: bool


class Evaluation:
    def __init__(self, envs: dict[int, EnvState], episodes: int) -> None:
        self._envs = envs
        share, extra = divmod(episodes, len(envs))
        self._wanted = {env_id: share + (at < extra) for at, env_id in enumerate(envs)}
        self._counted = dict.fromkeys(envs, 0)
        self._under_way: dict[int, list[Ended]] = defaultdict(list)  # by env
        self._unscored: dict[int, list[Ended]] = {}  # by env: a game's lives, if it may go on
        self._scored: set[int] = set()  # envs whose games now all began in the evaluation
        self._entries: list[tuple[int, int, list[Ended]]] = []  # round, env, and lives to add up
        self._tables: dict[Any, list[Episodes]] = defaultdict(list)  # of all that ended, by role
        self._numbers: dict[Any, Iterator[int]] = defaultdict(count)  # their rows, once joined
        for env_id in envs:
            self._hold_if_done(env_id)

    def add(self, batches: dict[Any, Batch]) -> bool:
        """Note the lives that ended. True if that completes an env's quota."""
        over: set[int] = set()
        for role, batch in batches.items():
            ends = batch.outcomes
            rows = np.flatnonzero(ends.terminated | ends.truncated)
            if len(rows):
                self._note(role, ends, rows)
                over.update(ends.env_id[ends.episode_over].tolist())
            if batch._delivery.has_unplayed and len(batch.unplayed):
                self._note(role, batch.unplayed, np.arange(len(batch.unplayed)))
        for env_id in over:
            self._end_episode(env_id, self._under_way.pop(env_id))
        for batch in batches.values():
            for env_id, _ in batch.cut:  # a restart: the rest of that episode never comes
                self._under_way.pop(env_id, None)
                self._unscored.pop(env_id, None)
        return sum(map(self._hold_if_done, over)) > 0

    def episodes(self, role: Any) -> Episodes:
        entries = [lives for *_, lives in sorted(self._entries, key=lambda entry: entry[:2])]
        numbers = [[life.number for life in lives] for lives in entries if lives[0].role == role]
        table = Episodes.join(self._tables[role] or [Episodes.empty()])
        episodes = table[np.array([each[-1] for each in numbers], np.int64)]
        for at, each in enumerate(numbers):
            if len(each) > 1:
                episodes.returns[at] = table.returns[each].sum(0)
                episodes.lengths[at] = table.lengths[each].sum()
        return episodes

    def _note(self, role: Any, ends: Standings, rows: np.ndarray) -> None:
        ended = Episodes.of(ends, rows)
        self._tables[role].append(ended)
        for row, unscored in zip(rows.tolist(), is_unscored(ended), strict=True):
            life = Ended(role, next(self._numbers[role]), ends._mid_game[row], unscored)
            self._under_way[int(ends.env_id[row])].append(life)

    def _end_episode(self, env_id: int, lives: list[Ended]) -> None:
        """Under a life-loss wrapper, it may be only a part of a game."""
        earlier, last = self._unscored.pop(env_id, []), lives[-1]
        began_before = last.mid_game and not earlier and env_id not in self._scored
        if not last.unscored:
            self._scored.add(env_id)
        if began_before:
            return
        if earlier and not last.mid_game:  # that game was over, with no score
            self._count(env_id, [earlier])
            earlier = []
        if last.unscored and len(lives) == 1:
            self._unscored[env_id] = [*earlier, last]
        else:
            self._count(env_id, [[*earlier, life] for life in lives])

    def _count(self, env_id: int, entries: list[list[Ended]]) -> None:
        if self._counted[env_id] < self._wanted[env_id]:  # a host's envs go on past theirs
            self._entries += [(self._counted[env_id], env_id, lives) for lives in entries]
            self._counted[env_id] += 1

    def release(self) -> None:
        for env in self._envs.values():
            env.held = False

    def _hold_if_done(self, env_id: int) -> bool:
        env = self._envs[env_id]
        env.held = all(self._counted[each] >= self._wanted[each] for each in env.env_ids)
        return env.held
