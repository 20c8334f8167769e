"""Fast, safe collection of reinforcement-learning experience over shared memory."""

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

if TYPE_CHECKING:
    from rollout.advantages import gae
    from rollout.batch import Batch
    from rollout.codecs import register_codec
    from rollout.collector import Collector
    from rollout.dataset import load
    from rollout.player import Act
    from rollout.pool import Pool
    from rollout.runs.config import Config
    from rollout.runs.runner import run
    from rollout.transitions import Episodes, Rollout, concat
    from rollout.tree import Ragged

__all__ = [
    "Act",
    "Batch",
    "Collector",
    "Config",
    "ConfigError",
    "CorruptRecord",
    "EnvError",
    "Episodes",
    "Misfit",
    "Pool",
    "Ragged",
    "RestartWarning",
    "Rollout",
    "RolloutError",
    "StallWarning",
    "StepTimeout",
    "UsageError",
    "WorkerDied",
    "concat",
    "gae",
    "load",
    "register_codec",
    "run",
]

# Imported on first use, so that a worker loads only what it needs to step envs.
_HOMES = {
    "Act": "player",
    "Batch": "batch",
    "Collector": "collector",
    "Config": "runs.config",
    "Episodes": "transitions",
    "Pool": "pool",
    "Ragged": "tree",
    "Rollout": "transitions",
    "concat": "transitions",
    "gae": "advantages",
    "load": "dataset",
    "register_codec": "codecs",
    "run": "runs.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"rollout.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
