"""Wrappers that report a game's score: `RecordEpisodeStatistics`, and SB3's `Monitor`."""

from typing import Any

from rollout.drivers.attributes import layers
from rollout.drivers.base import Driver, HostDriver, derives_from

# Package, class, and an attribute that becomes a new object when a game begins.
_KINDS = (
    ("gymnasium", "RecordEpisodeStatistics", "episode_start_time"),
    ("gym", "RecordEpisodeStatistics", "episode_returns"),
    ("stable_baselines3", "Monitor", "rewards"),
)


class Monitor:
    def __init__(self, wrapper: Any, marker: str) -> None:
        self._wrapper, self._marker = wrapper, marker
        self._game: Any = None

    def game_goes_on(self) -> bool:
        """Ask after each reset. True if a life-loss wrapper has kept that from the game."""
        before, self._game = self._game, getattr(self._wrapper, self._marker, None)
        return before is not None and before is self._game


def monitor_of(driver: Driver) -> Monitor | None:
    """The innermost one. That of a host's first env stands for all its envs."""
    env = driver.env
    if isinstance(driver, HostDriver):
        env = next(iter(getattr(getattr(env, "unwrapped", env), "envs", ())), None)
    for layer in reversed(list(layers(env))):
        for package, name, marker in _KINDS:
            if derives_from(layer, package, name):
                return Monitor(layer, "" if isinstance(driver, HostDriver) else marker)
    return None
