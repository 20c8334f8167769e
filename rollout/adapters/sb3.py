"""`VecEnv`: Stable-Baselines3's `SubprocVecEnv` on a pool; see docs/switching.md."""

import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from gymnasium.error import ResetNeeded
from stable_baselines3.common.vec_env import base_vec_env
from stable_baselines3.common.vec_env.subproc_vec_env import SubprocVecEnv

from rollout._os.cpus import usable_cpus
from rollout._os.memory import free_memory
from rollout._pool import arguments
from rollout._pool.arguments import count
from rollout._pool.pool import Pool
from rollout._pool.settings import MAX_ENVS
from rollout.adapters import lockstep, lockstep_drivers, lockstep_jobs
from rollout.adapters.lockstep import own_errors
from rollout.adapters.sb3_padding import AgentRolloutBuffer, VecMonitor, VecNormalize, skip_padding
from rollout.adapters.sb3_rows import AgentRows, EnvRows
from rollout.drivers import attributes
from rollout.errors import UsageError

__all__ = ["AgentRolloutBuffer", "VecEnv", "VecMonitor", "VecNormalize", "skip_padding"]

_HEADROOM = 2  # envs grow after their first reset, and the learner needs memory too

Factory = Callable[[], Any]
Indices = base_vec_env.VecEnvIndices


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
            else the agents of its first episode.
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
        with own_errors:
            self._rows.send(actions)
        self.waiting = True

    def step_wait(self) -> Any:
        if not self.waiting:
            raise UsageError("no step is pending: call step_async() before step_wait()")
        with own_errors:
            batch = self._pool.recv(wait_all=True)
        self.waiting = False
        return self._rows.read_step(batch, self.reset_infos)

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

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask(partial(attributes.has_attr, path=attr_name), None)())

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """`attr_name` may be a dotted path."""
        return self._ask(partial(lockstep_jobs.get_attr, attr_name), indices)()

    def get_attr_async(self, attr_name: str, indices: Indices = None) -> None:
        """Start a `get_attr`. Steps and other calls may come before its `get_attr_wait`."""
        if self._asked is not None:
            raise UsageError("a get_attr_async() is pending: call get_attr_wait() first")
        self._asked = self._ask(partial(lockstep_jobs.get_attr, attr_name), indices)

    def get_attr_wait(self) -> list[Any]:
        answer, self._asked = self._asked, None
        if answer is None:
            raise UsageError("nothing is pending: call get_attr_async() before get_attr_wait()")
        return answer()

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        self._ask(partial(lockstep_jobs.set_outermost, attr_name, value), indices)()

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        job = partial(lockstep_jobs.call, method_name, method_args, method_kwargs)
        return self._ask(job, indices)()

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        job = partial(lockstep_jobs.is_wrapped, wrapper_class.__module__, wrapper_class.__name__)
        return self._ask(job, indices)()

    def _ask(self, job: Callable[[Any], Any], indices: Any) -> Callable[[], list[Any]]:
        """Send `job` once to each env of these rows. What this returns gives a result per row."""
        env_ids = self._rows.env_ids.tolist()
        if indices is not None:
            rows = [indices] if isinstance(indices, int | np.integer) else indices
            env_ids = [env_ids[_row(row, len(env_ids))] for row in rows]
        distinct = list(dict.fromkeys(env_ids))
        with own_errors:
            pending = self._pool.apply(job, distinct, wait=False)

        def answer() -> list[Any]:
            with own_errors:
                results = dict(zip(distinct, pending.result(), strict=True))
            return [results[env_id] for env_id in env_ids]

        return answer


def _row(index: Any, rows: int) -> int:
    if not -rows <= operator.index(index) < rows:
        raise IndexError(f"expected a row from {-rows} to {rows - 1}, found {index}")
    return index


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
