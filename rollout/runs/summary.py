"""`Summary`: how a run stands, and the totals behind it."""

import time
from collections import defaultdict, deque
from typing import Any, Literal

import msgspec
import numpy as np

from rollout._data.episodes import Episodes
from rollout._data.scores import games_of
from rollout.runs.bottleneck import Load, bottleneck
from rollout.runs.chunks import by_role
from rollout.runs.config import Config
from rollout.runs.machine import Machine

RECENT_EPISODES = 100
_RECENT_REPORTS = 6
_LEAST_LOAD_SECONDS = 0.3  # a shorter run shows only how it started

Status = Literal["running", "finished", "interrupted", "failed"]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """How a run stands. While `status` is "running", rates cover the last few seconds.

    Attributes:
        status: "running", "finished", "interrupted" or "failed".
        seed: The config's, or the one that was drawn.
        steps: The transitions of this run.
        earlier_steps: Those that the dataset held before it.
        stored_steps: Those that it holds now.
        episodes: Lives that ended by themselves; under a monitor, the games that it reported.
        mean_return: The mean score of those, or None. The parts of a vector reward are added up.
        mean_length: Their mean length, or None. A monitor may count frames that a wrapper skips.
        recent_return: The mean score of the last 100.
        mean_return_by_role: That of each role.
        unscored: Lives that ended with no report from their monitor, as in the middle of a game.
        seconds: From the first step until the dataset is on disk.
        steps_per_second: Over that time.
        num_envs: In all.
        num_workers: In all.
        restarts: Of failed workers.
        load: The mean `batch_size`, and shares of the time: `workers_busy`, `busiest_worker`,
            `workers_cpu`, `policy_busy`, `writer_busy`, and `cpu_queue`, for which the worst-off
            process was ready but had no CPU. `other_programs` is their share of the run's CPUs.
        bottleneck: What limits the speed, and the setting to change.
        output: The dataset's absolute path, or None.
    """

    status: Status
    seed: int
    steps: int
    earlier_steps: int
    stored_steps: int
    episodes: int
    mean_return: float | None
    mean_length: float | None
    recent_return: float | None
    mean_return_by_role: dict[str, float]
    unscored: int = 0
    seconds: float
    steps_per_second: float
    num_envs: int = 0
    num_workers: int = 0
    restarts: int = 0
    load: Load = Load()
    bottleneck: str | None = None
    output: str | None


class Totals:
    """Counts what a run collects, in constant memory."""

    def __init__(self, config: Config, seed: int, earlier_steps: int = 0) -> None:
        self.steps = 0
        self._config = config
        self._seed = seed
        self._earlier_steps = earlier_steps
        self._num_envs = 0
        self._machine = Machine()
        self._first: dict[str, Any] = {}
        self._readings: deque[dict[str, Any]] = deque(maxlen=_RECENT_REPORTS)
        self._started = time.monotonic()
        self._seconds = 0.0
        self._forget_episodes()

    def add_rollout(self, data: Any) -> None:
        for role, part in by_role(data).items():
            self.steps += len(part)
            self._add(role, part.episodes)
        self._seconds = time.monotonic() - self._started

    def set_evaluation(self, result: Any) -> None:
        """Count these episodes in place of those so far."""
        self._forget_episodes()
        self.steps = 0
        for role, episodes in by_role(result).items():
            self._add(role, episodes)
            self.steps += int(episodes.lengths.sum())
        self._seconds = time.monotonic() - self._started

    def read(self, pool: Any, writer_seconds: float) -> None:
        """Note the pool's stats. The first reading starts the clock."""
        now = time.monotonic()
        ours = {"steps": self.steps, "writer_seconds": writer_seconds, "seconds": now}
        self._readings.append(pool.stats() | ours | {"machine": self._machine.read()})
        self._num_envs = pool.num_envs
        if not self._first:
            self._first, self._started = self._readings[0], now
        self._seconds = now - self._started

    def summary(self, status: Status, stored_steps: int) -> Summary:
        episodes, output = sum(self._counts.values()), self._config.output
        means = {r: self._returns[r] / n for r, n in self._counts.items() if n and r is not None}
        summary = Summary(
            status=status,
            seed=self._seed,
            steps=self.steps,
            earlier_steps=self._earlier_steps,
            stored_steps=stored_steps,
            episodes=episodes,
            unscored=self._unscored,
            mean_return=_mean(sum(self._returns[r] for r in sorted(self._returns)), episodes),
            mean_length=_mean(self._lengths, episodes),
            recent_return=_mean(sum(self._recent), len(self._recent)),
            mean_return_by_role=means,
            seconds=self._seconds,
            steps_per_second=_mean(self.steps, self._seconds) or 0.0,
            output=str(output.folder) if output else None,
        )
        return msgspec.structs.replace(summary, **self._from_readings(status == "running"))

    def _from_readings(self, recent: bool) -> dict[str, Any]:
        if not self._readings:
            return {}
        before, after = self._readings[0] if recent else self._first, self._readings[-1]
        sizes = {"num_envs": self._num_envs, "num_workers": len(after["workers"])}
        found: dict[str, Any] = sizes | {"restarts": after["restarts"]}
        if self._config.pool.num_workers == 0:
            found["num_workers"] = 0
        steps, seconds = (after[key] - before[key] for key in ("steps", "seconds"))
        if seconds >= _LEAST_LOAD_SECONDS:
            found["load"] = load = Load.between(before, after)
            found["bottleneck"] = bottleneck(load, self._config, **sizes)
            if recent:
                found["steps_per_second"] = steps / seconds
        return found

    def _forget_episodes(self) -> None:
        self._counts: dict[Any, int] = defaultdict(int)
        self._returns: dict[Any, float] = defaultdict(float)
        self._lengths = self._unscored = 0
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)

    def _add(self, role: Any, episodes: Episodes) -> None:
        scores, lengths = games_of(episodes)
        self._counts[role] += len(scores)
        self._unscored += len(episodes) - len(scores)
        # One after the other, so that not even the rounding depends on where chunks end.
        self._returns[role] = float(np.append(self._returns[role], scores).cumsum()[-1])
        self._lengths += int(lengths.sum())
        self._recent.extend(scores[-RECENT_EPISODES:].tolist())


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None
