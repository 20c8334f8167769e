"""Stable-Baselines3's `SubprocVecEnv` and its Rocket League variant; see docs/replacements.md."""

import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from gymnasium.error import ResetNeeded
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import base_vec_env
from stable_baselines3.common.vec_env.subproc_vec_env import SubprocVecEnv

from rollout._os.cpus import usable_cpus
from rollout._os.memory import free_memory
from rollout._pool import arguments
from rollout._pool.arguments import count
from rollout._pool.pool import Pool
from rollout._pool.settings import MAX_ENVS
from rollout.adapters import lockstep, lockstep_drivers, lockstep_jobs, sb3_masks
from rollout.adapters.lockstep import own_errors
from rollout.adapters.sb3_padding import (
    AgentRolloutBuffer,
    VecMonitor,
    VecNormalize,
    protect_learner,
    skip_padding,
)
from rollout.adapters.sb3_rows import AgentRows, EnvRows
from rollout.drivers import attributes
from rollout.errors import UsageError, WorkerFailure

__all__ = [
    "AgentRolloutBuffer",
    "SB3MultipleInstanceEnv",
    "VecEnv",
    "VecMonitor",
    "VecNormalize",
    "skip_padding",
]

_HEADROOM = 2  # envs grow after their first reset, and the learner needs memory too
_MATCH_BYTES = 100 * 2**20  # a worker with an rlgym_sim match

Factory = Callable[[], Any]
Indices = base_vec_env.VecEnvIndices
Path = str | Sequence[str]  # "sim.gravity" or ("sim", "gravity")


class VecEnv(SubprocVecEnv):
    """A row for each Gymnasium env, or for each agent slot of each match.

    Args:
        env_fns: A function for each env, or one for all `num_instances`.
        start_method: "fork", or "spawn" or "forkserver" for a clean interpreter. By default, as a
            `Pool` chooses.
        num_workers: By default one per env, unless the envs are known to keep no shared state.
        num_instances: How many envs to build, or "auto" for as many as CPUs and memory allow.
        wait_time: Seconds between building one env and the next.
        max_agents: The slots of every match, or of each. By default what the match declares, or
            else the agents of its first episode. A match that fields more is an error.
        padding: With True, rows without an agent are stepped even for a caller who has not called
            `skip_padding`.
    """

    def __init__(
        self,
        env_fns: Sequence[Factory] | Factory,
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        num_instances: int | Literal["auto"] | None = None,
        wait_time: float | None = None,
        max_agents: int | Sequence[int] | None = None,
        padding: bool = False,
    ) -> None:
        if not isinstance(padding, bool):
            raise TypeError(f"expected padding to be True or False, found {padding!r}")
        self.waiting = self.closed = self._started = False
        self._asked: Callable[[], list[Any]] | None = None
        self._pool = pool = _start_pool(
            env_fns, start_method, num_instances, num_workers, wait_time
        )
        try:
            with own_errors:
                is_match = pool.in_flight > 0  # a pool resets matches at once, to see their spaces
                if max_agents is not None and not is_match:
                    raise ValueError("max_agents is for matches, found envs with one agent")
                if num_instances == "auto" and (more := _affordable_workers(pool)):
                    pool.add_workers(more)
                self._rows = AgentRows(pool, max_agents, padding) if is_match else EnvRows(pool)
            self.num_instances = pool.num_envs
            base_vec_env.VecEnv.__init__(self, len(self._rows.env_ids), *self._rows.spaces)
        except BaseException:
            pool.close()
            raise

    @property
    def env_ids(self) -> np.ndarray:
        """The env or match of each row."""
        return self._rows.env_ids.copy()

    @property
    def active(self) -> np.ndarray:
        """Which rows of the latest observation have an agent. The others' actions are ignored."""
        return self._rows.active.copy()

    def reset(self) -> Any:
        with own_errors:
            self._rows.reset(self._seeds, self._options)
            self.waiting = self._started = False
            observations, self.reset_infos = self._rows.read_reset(self._pool.recv(wait_all=True))
        self._started = True
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        if not self._started:
            raise ResetNeeded("the envs must be reset before they step")
        if self.waiting:
            raise UsageError("a step is pending: call step_wait() before the next step_async()")
        try:
            self._rows.send(actions)
        except WorkerFailure:  # a `with` on every step would cost a tenth of a quick one
            with own_errors:
                raise
        self.waiting = True

    def step_wait(self) -> Any:
        if not self.waiting:
            raise UsageError("no step is pending: call step_async() before step_wait()")
        try:
            received: Any = self._rows.receive()
        except WorkerFailure:
            with own_errors:
                raise
        self.waiting = False
        return self._rows.read_step(received, self.reset_infos)

    def close(self) -> None:
        self.closed = True
        with own_errors:
            self._pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """An image of each env or match."""
        if self.render_mode != "rgb_array":
            message = f"expected render_mode 'rgb_array' for images, found {self.render_mode!r}"
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_instances
        with own_errors:
            return self._pool.render()

    def has_attr(self, attr_name: Path) -> bool:
        if self._masked_rows(path := _dotted(attr_name)):
            return True
        return all(self._ask(partial(attributes.has_attr, path=path), None)())

    def get_attr(self, attr_name: Path, indices: Indices = None) -> list[Any]:
        return self._ask(partial(lockstep_jobs.get_attr, _dotted(attr_name)), indices)()

    def get_attr_async(self, attr_name: Path, indices: Indices = None) -> None:
        """Start a `get_attr`. Steps and other calls may come before its `get_attr_wait`."""
        if self._asked is not None:
            raise UsageError("a get_attr_async() is pending: call get_attr_wait() first")
        self._asked = self._ask(partial(lockstep_jobs.get_attr, _dotted(attr_name)), indices)

    def get_attr_wait(self) -> list[Any]:
        """The result of `get_attr_async`."""
        answer, self._asked = self._asked, None
        if answer is None:
            raise UsageError("nothing is pending: call get_attr_async() before get_attr_wait()")
        return answer()

    def set_attr(self, attr_name: Path, value: Any, indices: Indices = None) -> None:
        if "." in (path := _dotted(attr_name)):
            self._ask(partial(attributes.set_attr, path=path, value=value), indices)()
        else:
            self._ask(partial(lockstep_jobs.set_outermost, path, value), indices)()

    def env_method(
        self, method_name: Path, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        path = _dotted(method_name)
        if (rows := self._masked_rows(path)) and not (method_args or method_kwargs):
            if self.waiting:
                raise UsageError("a step is pending: call step_wait() before asking for masks")
            with own_errors:
                return list(rows.action_masks()[self._chosen(indices)])
        job = partial(lockstep_jobs.call, path, method_args, method_kwargs)
        return self._ask(job, indices)()

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        rows = self._rows
        if wrapper_class is Monitor and isinstance(rows, AgentRows) and rows.is_evaluated():
            # It then counts the episodes that the rows report, and not each end of padding.
            return [True] * len(self._chosen(indices))
        job = partial(lockstep_jobs.is_wrapped, wrapper_class.__module__, wrapper_class.__name__)
        return self._ask(job, indices)()

    def _masked_rows(self, path: str) -> AgentRows | None:
        """The rows, if `path` asks for masks and they have one for each agent."""
        rows = self._rows
        if path == sb3_masks.METHOD and isinstance(rows, AgentRows) and rows.masks.exist:
            return rows
        return None

    def _chosen(self, indices: Any) -> list[int]:
        rows = len(self._rows.env_ids)
        if indices is None:
            return list(range(rows))
        listed = [indices] if isinstance(indices, int | np.integer) else indices
        return [_row(index, rows) for index in listed]

    def _ask(self, job: Callable[[Any], Any], indices: Any) -> Callable[[], list[Any]]:
        """Send `job` once to each env of these rows. What this returns gives a result per row."""
        env_ids = self._rows.env_ids[self._chosen(indices)].tolist()
        distinct = list(dict.fromkeys(env_ids))
        with own_errors:
            pending = self._pool.apply(job, distinct, wait=False)

        def answer() -> list[Any]:
            with own_errors:
                results = dict(zip(distinct, pending.result(), strict=True))
            return [results[env_id] for env_id in env_ids]

        return answer


class SB3MultipleInstanceEnv(VecEnv):
    """`rlgym_sim` matches, each in a process and a `Gym` of its own, with a row for each car.

    Args:
        match_func_or_matches: A list of `Match`es, or a function that returns one. It is called in
            this process, once for each instance.
        num_instances: How many to build from the function, or "auto" for
            `estimate_supported_processes()`.
        wait_time: Seconds between starting one match and the next.
        tick_skip, dodge_deadzone, copy_gamestate_every_step: Passed to each `Gym`.
    """

    def __init__(
        self,
        match_func_or_matches: Factory | Sequence[Any],
        num_instances: int | Literal["auto"] | None = None,
        wait_time: float = 0,
        tick_skip: int = 8,
        dodge_deadzone: float = 0.5,
        copy_gamestate_every_step: bool = False,
    ) -> None:
        from rlgym_sim.gym import Gym

        matches = match_func_or_matches
        if callable(matches):
            if num_instances == "auto":
                num_instances = self.estimate_supported_processes()
            matches = [matches() for _ in range(count("num_instances", num_instances, 1, MAX_ENVS))]
        if not isinstance(matches, Sequence) or not all(hasattr(m, "agents") for m in matches):
            raise TypeError(
                f"expected a list of rlgym_sim matches, or a function that returns one, "
                f"found {matches!r}"
            )
        build = partial(
            Gym,
            tick_skip=tick_skip,
            dodge_deadzone=dodge_deadzone,
            copy_gamestate_every_step=copy_gamestate_every_step,
            gravity=1,
            boost_consumption=1,
        )
        super().__init__([partial(build, m) for m in matches], wait_time=wait_time, padding=True)
        self.n_agents_per_env: list[int] = np.bincount(self.env_ids).tolist()

    def reset(self) -> Any:
        protect_learner(self)  # scripts for the original do not know of `skip_padding`
        return super().reset()

    @staticmethod
    def estimate_supported_processes() -> int:
        """One for each usable CPU, as far as free memory goes, and at least 1."""
        return max(1, min(usable_cpus(), free_memory() // (_HEADROOM * _MATCH_BYTES)))


def _dotted(path: Path) -> str:
    if isinstance(path, str):
        return path
    if not (isinstance(path, list | tuple) and path and all(isinstance(n, str) for n in path)):
        raise TypeError(f"expected a name, or a tuple or list of names, found {path!r}")
    return ".".join(path)


def _row(index: Any, rows: int) -> int:
    if not -rows <= operator.index(index) < rows:
        raise IndexError(f"expected a row from {-rows} to {rows - 1}, found {index}")
    return operator.index(index)


def _start_pool(
    env_fns: Any, context: Any, instances: Any, workers: int | None, wait_time: float | None
) -> Pool:
    if callable(env_fns) != (instances is not None):
        raise TypeError("expected a list of functions, or one function and num_instances")
    if instances == "auto":
        if workers is not None:
            raise ValueError("num_instances='auto' gives each env a worker; leave out num_workers")
        env_fns = [env_fns]  # what the first one takes shows how many more will fit
    elif instances is not None:
        env_fns = [env_fns] * count("num_instances", instances, 1, MAX_ENVS)
    return lockstep.start_pool(
        lockstep_drivers.for_sb3,
        list(env_fns),
        num_workers=workers,
        start_method=arguments.start_method(context),
        launch_delay=wait_time,
    )


def _affordable_workers(pool: Pool) -> int:
    """How many more like its first worker fit the CPUs and the free memory."""
    each = _HEADROOM * pool.stats()["workers"][0]["memory_bytes"]
    return max(0, min(usable_cpus() - pool.num_workers, free_memory() // max(each, 1)))
