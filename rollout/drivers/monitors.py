"""Wrappers that report a game's score: `RecordEpisodeStatistics`, and SB3's `Monitor`."""

import sys
from collections.abc import Callable
from functools import partial
from operator import eq, is_
from typing import Any

from rollout.drivers.attributes import layers
from rollout.drivers.base import Driver, HostDriver, derives_from

# Package, class, an attribute that is renewed when a game begins, and how to compare it.
_KINDS = (
    ("gymnasium", "RecordEpisodeStatistics", "episode_start_time", eq),
    ("gym", "RecordEpisodeStatistics", "episode_returns", is_),
    ("stable_baselines3", "Monitor", "rewards", is_),
)

_COUNTER = "rollout_count_games"

Call = Callable[..., Any]  # (method, *arguments), with a result for each of a host's envs


class Monitor:
    """Two results of `marker()` are the `same` within one game."""

    def __init__(self, marker: Callable[[], Any], same: Callable[[Any, Any], Any]) -> None:
        self._marker, self._same = marker, same
        self._game: Any = None
        self.mid_game = False

    def note_reset(self) -> None:
        """Sets `mid_game` if a life-loss wrapper has kept the reset from the game."""
        before, self._game = self._game, self._marker()
        self.mid_game = before is not None and bool(self._same(before, self._game))


def monitor_of(driver: Driver) -> Monitor | None:
    return None if isinstance(driver, HostDriver) else _innermost(driver.env)


def hosted_monitors(driver: HostDriver) -> list[Monitor | None]:
    """That of each of its envs."""
    host = getattr(driver.env, "unwrapped", driver.env)
    if derives_from(host, "gymnasium", "AsyncVectorEnv"):
        return _in_subprocesses(host.call, driver.size)
    if derives_from(host, "stable_baselines3", "SubprocVecEnv"):
        return _in_subprocesses(host.env_method, driver.size)
    if derives_from(host, "gym", "AsyncVectorEnv") and hasattr(host, "call"):  # 0.21 has none
        host.set_attr(_COUNTER, _GameCounter())
        return [
            Monitor(partial(_games, host.call, env), eq) if games else None
            for env, games in enumerate(host.call(_COUNTER))
        ]
    envs = getattr(host, "envs", None)
    if isinstance(envs, list | tuple) and len(envs) == driver.size:
        return list(map(_innermost, envs))
    return [None] * driver.size


def _innermost(env: Any) -> Monitor | None:
    for layer in reversed(list(layers(env))):
        for package, name, marker, same in _KINDS:
            if derives_from(layer, package, name):
                return Monitor(partial(getattr, layer, marker, None), same)
    return None


def _in_subprocesses(call: Call, size: int) -> list[Monitor | None]:
    """Only copies of attributes come from there, and asking for a missing one ends the process."""
    if all(call("has_wrapper_attr", "get_episode_times")):
        return [Monitor(partial(_steps, call, env), _same_start) for env in range(size)]
    if all(call("has_wrapper_attr", "episode_start_time")):
        return [Monitor(partial(_start_time, call, env), eq) for env in range(size)]
    return [None] * size


class _GameCounter:
    """Runs in a subprocess of gym, whose envs cannot be asked whether they have an attribute."""

    def __init__(self) -> None:
        self._monitor: Monitor | None = None
        self._games = 0

    def __call__(self) -> int:
        """How many games it has seen begin: none without a monitor."""
        # gym's worker loop, which calls this, does not pass its env.
        self._monitor = self._monitor or _innermost(sys._getframe(1).f_locals.get("env"))
        if self._monitor:
            self._monitor.note_reset()
            self._games += not self._monitor.mid_game
        return self._games


def _games(call: Call, env: int) -> int:
    return call(_COUNTER)[env]


def _start_time(call: Call, env: int) -> float:
    return call("get_wrapper_attr", "episode_start_time")[env]


def _steps(call: Call, env: int) -> range:
    """Those of the game so far, among all that SB3's `Monitor` has seen."""
    total = call("get_total_steps")[env]
    return range(total - len(call("get_wrapper_attr", "rewards")[env]), total)


def _same_start(before: range, now: range) -> bool:
    return before.start in now
