"""Fast, safe collection of reinforcement-learning experience over shared memory."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollout.errors import (
    ConfigError,
    CorruptRecord,
    EnvError,
    Misfit,
    RestartWarning,
    RolloutError,
    StallWarning,
    StepTimeout,
    UsageError,
    WorkerDied,
)

if sys.platform == "win32":
    raise ImportError("rollout runs on Linux and macOS. On Windows, use WSL2: `wsl --install`.")

if TYPE_CHECKING:
    from rollout._codec.codecs import register_codec
    from rollout._collect.act import Act
    from rollout._collect.collector import Collector
    from rollout._data.advantages import gae, vtrace
    from rollout._data.batch import Batch, Cut, Infos, Outcomes, Standings
    from rollout._data.episodes import Episodes
    from rollout._data.metrics import Metric
    from rollout._data.normalizer import Normalizer
    from rollout._data.replay.buffer import Replay
    from rollout._data.replay.store import Sample, SampleWithGlobalState
    from rollout._data.reward_scaler import RewardScaler
    from rollout._data.sequences import Sequences
    from rollout._data.transitions import Rollout, concat
    from rollout._pool.calls import Pending
    from rollout._pool.pool import Pool
    from rollout._tree import Ragged
    from rollout.dataset import load
    from rollout.runs.config import Config
    from rollout.runs.runner import run
    from rollout.runs.summary import Summary

__all__ = [
    "Act",
    "Batch",
    "Collector",
    "Config",
    "ConfigError",
    "CorruptRecord",
    "Cut",
    "EnvError",
    "Episodes",
    "Infos",
    "Metric",
    "Misfit",
    "Normalizer",
    "Outcomes",
    "Pending",
    "Pool",
    "Ragged",
    "Replay",
    "RestartWarning",
    "RewardScaler",
    "Rollout",
    "RolloutError",
    "Sample",
    "SampleWithGlobalState",
    "Sequences",
    "StallWarning",
    "Standings",
    "StepTimeout",
    "Summary",
    "UsageError",
    "WorkerDied",
    "concat",
    "gae",
    "load",
    "register_codec",
    "run",
    "vtrace",
]

# Imported on first use, so that a worker loads only what it needs to step envs.
_MODULES = {
    "Act": "_collect.act",
    "Batch": "_data.batch",
    "Collector": "_collect.collector",
    "Config": "runs.config",
    "Cut": "_data.batch",
    "Episodes": "_data.episodes",
    "Infos": "_data.batch",
    "Metric": "_data.metrics",
    "Normalizer": "_data.normalizer",
    "Outcomes": "_data.batch",
    "Pending": "_pool.calls",
    "Pool": "_pool.pool",
    "Ragged": "_tree",
    "Replay": "_data.replay.buffer",
    "RewardScaler": "_data.reward_scaler",
    "Rollout": "_data.transitions",
    "Sample": "_data.replay.store",
    "SampleWithGlobalState": "_data.replay.store",
    "Sequences": "_data.sequences",
    "Standings": "_data.batch",
    "Summary": "runs.summary",
    "concat": "_data.transitions",
    "gae": "_data.advantages",
    "load": "dataset",
    "register_codec": "_codec.codecs",
    "run": "runs.runner",
    "vtrace": "_data.advantages",
}


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rollout' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"rollout.{_MODULES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
