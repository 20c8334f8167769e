"""What parent and worker tell each other, besides steps."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout._codec.pickling import Packed
from rollout._inheritance.log_relay import LoggingState
from rollout._inheritance.pickle_file import Place


class Functions(NamedTuple):
    """The user's own, which a worker inherits or finds in a `PickleFile`."""

    setup: Callable[[], object] | None
    probe: Callable[[Any], Any] | None
    roles: Callable[[int, Any], str] | None
    factories: dict[int, Callable[[], Any]]  # by key


class EnvPlan(NamedTuple):
    factory: int  # its key
    env_id: int
    seed: int | None
    first_life: int


class Plan(NamedTuple):
    """Which envs a worker builds, and how."""

    envs: list[EnvPlan]
    seed: int
    autoreset: bool
    global_state: bool
    launch_delay: float
    close_timeout: float
    may_split: bool  # stop building at an env that needs a process of its own


class Start(NamedTuple):
    plan: Plan
    logging: LoggingState
    script: Place | None  # these two are for a worker that is no copy of the caller
    functions: Place | None


class Call(NamedTuple):
    number: int
    jobs: list[tuple[int, Packed]]  # an env's index, and a function of its driver


class Close(NamedTuple):
    pass


class Built(NamedTuple):
    sizes: list[int | None]  # of each host; None for a plain env
    last_needs_process: bool


class Closed(NamedTuple):
    env: int


class NewRole(NamedTuple):
    """Spaces that this worker has not used before. They take its next role number."""

    name: str | None
    spaces: Packed  # of observations, actions and the global state, or None for that
    layouts: Packed
    env: int
    agent: str


class RewardSize(NamedTuple):
    """How many parts the first reward had that this worker saw for a role."""

    name: str | None
    size: int
    env: int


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
