"""What parent and worker tell each other, besides steps."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle


class Packed:
    """A value that is unpickled only when asked for, so that an error has someone to go to."""

    def __init__(self, value: Any) -> None:
        self._pickled = cloudpickle.dumps(value)

    def unpack(self) -> Any:
        return pickle.loads(self._pickled)

    def is_copy_of(self, other: "Packed") -> bool:
        return self._pickled == other._pickled


class Unpacked(Packed):
    """The same for a worker in the caller's process, where a debugger wants the real thing."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def unpack(self) -> Any:
        return self._value


class EnvPlan(NamedTuple):
    factory: Packed
    env_id: int
    seed: int | None
    first_life: int


class Plan(NamedTuple):
    """All that a worker needs to build its envs."""

    envs: list[EnvPlan]
    seed: int
    hooks: Packed  # (probe, roles)
    autoreset: bool
    launch_delay: float


class Start(NamedTuple):
    plan: Plan
    registry: list[Any]
    codecs: Packed


class Call(NamedTuple):
    number: int
    jobs: list[tuple[int, Packed]]  # an env's index, and a function of its driver


class Close(NamedTuple):
    pass


class Reply(NamedTuple):
    """Wraps each of the messages below, so that a stale one cannot pass for new."""

    serial: int
    message: Any


class Built(NamedTuple):
    sizes: list[int | None]  # of each host; None for a plain env


class NewRole(NamedTuple):
    """Spaces that this worker has not used before. They take its next role number."""

    name: str | None
    spaces: Packed
    layouts: Packed
    env: int
    agent: str


class Failed(NamedTuple):
    env: int
    phase: int
    summary: str
    traceback: str
    error: Packed | None

    @classmethod
    def of(cls, env: int, phase: int, error: BaseException) -> "Failed":
        packed = None
        with contextlib.suppress(Exception):
            packed = Packed(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(env, int(phase), summary, "".join(traceback.format_exception(error)), packed)


class Answer(NamedTuple):
    number: int
    results: list[bytes | Failed]  # for each job, encoded


Job = Callable[[Any], Any]
