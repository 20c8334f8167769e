"""Everything that rollout raises on its own account."""

from collections.abc import Sequence


class RolloutError(Exception):
    """The base of all errors that rollout raises on its own account."""


class WorkerFailure(RolloutError):
    """Something went wrong in a worker, in `phase`: build, reset, step, call, close or idle."""

    def __init__(self, message: str, env_ids: Sequence[int] = (), phase: str = "") -> None:
        super().__init__(message)
        self.env_ids = list(env_ids)
        self.phase = phase


class EnvError(WorkerFailure):
    """An env raised, or returned data that does not fit its space.

    The message holds the worker's traceback, for every failure of that moment. `__cause__` is the
    env's own exception, if that survives pickling.

    Attributes:
        env_ids: The envs that failed.
        phase: What they were doing: "build", "reset", "step", "call", "close" or "idle".
    """


class SpacesDiffer(EnvError):
    """Envs disagree about their spaces. `clash` says how, without the message's advice."""

    clash = ""


class WorkerDied(WorkerFailure):
    """A worker ended unasked, or was killed. After a crash, the message has its Python stack.

    Attributes:
        env_ids: Its envs.
        phase: As for `EnvError`.
        exitcode: If negative, the number of a signal.
    """

    exitcode: int | None = None


class StepTimeout(WorkerDied, TimeoutError):
    """A step or reset took longer than `step_timeout`, so its worker was killed."""


class UsageError(RolloutError, ValueError):
    """A call that the pool's state does not allow. Nothing was sent."""


class ConfigError(RolloutError, ValueError):
    """A config that cannot be run. The message names the key and the fix."""


class CorruptRecord(RolloutError):
    """Shared memory holds something that no healthy worker writes."""


class Misfit(RolloutError, ValueError):
    """Data that does not fit its space, or cannot travel. The message leads to the leaf."""

    path = ""

    def within(self, step: str) -> "Misfit":
        """Put `step` in front of the path, on the way out of a nested value."""
        self.path = step + self.path
        return self

    def __str__(self) -> str:
        return f"{self.path}: {self.args[0]}" if self.path else str(self.args[0])


class AbsentInfo(RolloutError, KeyError):
    """An info lacks a key that was asked for without a default."""


class StallWarning(RuntimeWarning):
    """An env has been in one call for a long time, or was killed because it did not close."""


class RestartWarning(RuntimeWarning):
    """A worker failed and was replaced."""
