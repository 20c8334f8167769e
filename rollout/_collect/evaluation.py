"""Counts whole episodes, with a quota per env so that short ones do not crowd out long ones."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from rollout._data.batch import Batch
from rollout._data.episodes import Episodes
from rollout._pool.pool import Pool
from rollout._protocol.seeds import Seed
from rollout._scheduler.state import EnvState


def reset_after_evaluation(pool: Pool, seed: Seed) -> None:
    """Generators that an evaluation has seeded would give the same episodes after each one."""
    pool.reset(seed=None if seed is None else pool.core.settings.seeds.spawn())


class Evaluation:
    def __init__(self, envs: dict[int, EnvState], episodes: int) -> None:
        self._envs = envs
        share, extra = divmod(episodes, len(envs))
        self._wanted = {env_id: share + (at < extra) for at, env_id in enumerate(envs)}
        self._counted = dict.fromkeys(envs, 0)
        self._under_way: dict[int, list[Any]] = defaultdict(list)  # lives that ended, by env
        self._lives: list[Any] = []
        self._tables: dict[Any, list[Episodes]] = defaultdict(list)  # of all that ended, by role
        self._numbers: dict[Any, Iterator[int]] = defaultdict(count)  # their rows, once joined
        for env_id in envs:
            self._hold_if_done(env_id)

    def add(self, batches: dict[Any, Batch]) -> bool:
        """Note the lives that ended. True if that completes an env's quota."""
        over = set()
        for role, batch in batches.items():
            ends = batch.outcomes
            rows = np.flatnonzero(ends.terminated | ends.truncated)
            if len(rows):
                ended = Episodes.of(ends, rows)
                self._tables[role].append(ended)
                for row, env_id in zip(rows.tolist(), ended.env_id.tolist(), strict=True):
                    number = next(self._numbers[role])
                    self._under_way[env_id].append((self._counted[env_id], env_id, role, number))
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
        numbers = [number for _, _, name, number in lives if name == role]
        return Episodes.join(self._tables[role] or [Episodes.empty()])[np.array(numbers, np.int64)]

    def release(self) -> None:
        for env in self._envs.values():
            env.held = False

    def _hold_if_done(self, env_id: int) -> bool:
        env = self._envs[env_id]
        env.held = all(self._counted[each] >= self._wanted[each] for each in env.env_ids)
        return env.held
