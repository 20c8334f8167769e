"""`VectorEnv`: Gymnasium's `AsyncVectorEnv` on a pool; see docs/replacements.md."""

import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from gymnasium import Env
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, utils
from gymnasium.vector.async_vector_env import AsyncState, AsyncVectorEnv

from rollout._data.batch import Batch
from rollout._data.rows import Rows
from rollout._pool.arguments import count, start_method
from rollout._pool.calls import Pending
from rollout._pool.pool import Pool
from rollout.adapters import gymnasium_batching as batching
from rollout.adapters import lockstep, lockstep_drivers, lockstep_jobs
from rollout.adapters.gymnasium_batching import batched_infos, concatenated
from rollout.adapters.lockstep import own_errors
from rollout.errors import UsageError, WorkerFailure

T = TypeVar("T")
_ITERABLE = np.ndarray, Iterable  # the first is quicker to test
# Looking a member up in its enum is slow, before Python 3.12.
_IDLE, _STEPPING = AsyncState.DEFAULT, AsyncState.WAITING_STEP
_SAME_STEP, _DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class VectorEnv(AsyncVectorEnv):
    """Takes the arguments of `AsyncVectorEnv`, and `num_workers`.

    A call that is out of order goes to the base class, so that the error is Gymnasium's own.

    `num_workers` is by default one per env, unless the envs are known to keep no shared state. With
    0, they run in this process. `max_concurrency` limits it.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
    ) -> None:
        if worker is not None:
            raise ValueError("expected no `worker`: rollout runs its own. Wrap the envs instead")
        batching.check_observation_mode(observation_mode)
        self.env_fns = env_fns = list(env_fns)
        self.shared_memory, self.copy, self.context = shared_memory, copy, context
        self.daemon, self.worker, self.max_concurrency = daemon, worker, max_concurrency
        self.observation_mode: Any = observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.num_envs = len(env_fns)
        self.parent_pipes, self.processes = [], []

        self._pool = _start_pool(
            env_fns, self.autoreset_mode, context, num_workers, max_concurrency
        )
        try:
            with own_errors:
                each = self._pool.apply(lockstep_jobs.spaces)
                [(metadata, self.render_mode)] = self._pool.apply(lockstep_jobs.rendering_of, 0)
            observed, acted = map(list, zip(*each, strict=True))
            self.action_space, self.single_action_space = batching.action_spaces(acted)
            self.observation_space, self.single_observation_space = batching.observation_spaces(
                observed, observation_mode
            )
        except BaseException:
            self._pool.close()
            raise
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        self.observations = utils.create_empty_array(self.single_observation_space, self.num_envs)
        self._rows = np.arange(self.num_envs)
        self._needs_reset = set(range(self.num_envs))
        self._started = self._overdue = False
        self._call: Pending | None = None
        self._state = _IDLE

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        keywords = self._reset_keywords(seed, options)
        if not self._started and len(keywords) < self.num_envs:
            raise ResetNeeded("expected the first reset to be of all envs, found a `reset_mask`")
        with own_errors:
            self._pool.reset(list(keywords), options=list(keywords.values()))
        self._started, self._overdue = True, False
        self._state = AsyncState.WAITING_RESET

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        if self._state is not AsyncState.WAITING_RESET or self.closed:
            super().reset_wait()
        batch = self._conclude(self._receive, timeout)
        self._needs_reset -= set(batch.env_id.tolist())
        self.observations = concatenated(self.single_observation_space, self._pool.waiting().obs)
        return self.observations, batched_infos(batch.infos.blobs, batch.env_id, self.num_envs)

    def step_async(self, actions: Any) -> None:
        if self._state is not _IDLE or self.closed:
            super().step_async(actions)
        if not isinstance(actions, _ITERABLE):
            raise TypeError(f"expected actions for {self.num_envs} envs, found {actions!r}")
        if self._needs_reset:
            raise ResetNeeded(f"envs {sorted(self._needs_reset)} must be reset before they step")
        try:
            self._pool.send(actions)
        except WorkerFailure:  # a `with` on every step would cost a tenth of a quick one
            with own_errors:
                raise
        self._state = _STEPPING

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._state is not _STEPPING or self.closed:
            super().step_wait()
        obs, acting, outcomes = self._conclude(self._pool.core.receive_step, timeout)
        if self.autoreset_mode is _SAME_STEP:
            infos = self._infos_with_finals(acting, outcomes)
        else:
            infos = batched_infos(outcomes.blobs("info"), self._rows, self.num_envs)
            if self.autoreset_mode is _DISABLED:
                self._needs_reset = set(outcomes.column("episode_over").nonzero()[0].tolist())
        self.observations = obs = concatenated(self.single_observation_space, obs)
        terminated, truncated = outcomes.column("terminated"), outcomes.column("truncated")
        return obs, outcomes.rewards(), terminated, truncated, infos

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if self._state is not _IDLE or self.closed:
            super().call_async(name)
        if name in ("reset", "step", "close"):
            raise ValueError(f"`call` cannot run {name!r}; use the vector env's own method")
        with own_errors:
            job = partial(lockstep_jobs.call_or_get, name, args, kwargs)
            self._call = self._pool.apply(job, wait=False)
        self._state = AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        if self._state is not AsyncState.WAITING_CALL or self.closed:
            super().call_wait()
        assert self._call is not None
        return tuple(self._conclude(self._call.result, timeout))

    def set_attr(self, name: str, values: Any) -> None:
        if self._state is not _IDLE or self.closed:
            super().set_attr(name, values)
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"expected {self.num_envs} values for {name!r}, found {len(values)}")
        with own_errors:
            self._pool.apply([partial(lockstep_jobs.set_wrapper_attr, name, v) for v in values])

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Give a pending call `timeout` seconds, then close the pool, which takes bounded time."""
        try:
            with suppress(UsageError):  # after a Ctrl-C, the pending call may have been received
                super().close_extras(timeout or 0, terminate)
        finally:
            self.closed = True
            with own_errors:
                self._pool.close(interrupt=True)

    def _reset_keywords(self, seed: Any, options: Any) -> dict[int, dict[str, Any]]:
        """By env, what the base class would send to its workers, once it has checked it."""
        commands: list[tuple[str, Any]] = []
        pipe: Any = SimpleNamespace(send=commands.append)
        state, self.parent_pipes = self._state, [pipe] * self.num_envs
        try:
            if self._overdue and "reset_mask" not in (options or ()):
                self._state = _IDLE  # the reset follows the late call, and replaces it
            # A copy, since it removes the mask, which RecordEpisodeStatistics reads afterwards.
            super().reset_async(seed, copy(options))
        finally:
            self._state, self.parent_pipes = state, []
        return {env: keywords for env, (name, keywords) in enumerate(commands) if name == "reset"}

    def _conclude(self, result: Callable[[float | None], T], timeout: float | None) -> T:
        """The result of the pending call. After a timeout or Ctrl-C, it is still pending."""
        self._overdue = True
        try:
            value = result(timeout)
        except WorkerFailure:
            self._state, self._overdue = _IDLE, False
            with own_errors:
                raise
        except TimeoutError:
            message = f"the envs have not finished their {self._state.value} in {timeout} s"
            raise multiprocessing.TimeoutError(message) from None
        self._state, self._overdue = _IDLE, False
        return value

    def _receive(self, timeout: float | None) -> Batch:
        if timeout is not None and not self._pool.wait(timeout):
            raise TimeoutError
        return self._pool.recv(wait_all=True)

    def _infos_with_finals(self, acting: Rows, outcomes: Rows) -> dict[str, Any]:
        infos = batched_infos(acting.blobs("info"), self._rows, self.num_envs)
        (ended,) = outcomes.column("episode_over").nonzero()
        if len(ended):
            infos |= batched_infos(outcomes.take(ended).blobs("info"), ended, self.num_envs)
        return infos


def _start_pool(
    env_fns: list[Any], mode: AutoresetMode, context: Any, num_workers: int | None, at_once: Any
) -> Pool:
    if at_once is not None:
        if not isinstance(at_once, int | np.integer):
            raise ValueError(f"expected an integer max_concurrency, found {at_once!r}")
        at_once = count("max_concurrency", at_once)
        if num_workers is not None:  # then fewer workers do, and cost less
            num_workers, at_once = min(at_once, num_workers), None
    build = partial(lockstep_drivers.for_gymnasium, same_step=mode is _SAME_STEP)
    # Forked workers inherit NumPy's global generator, so a script that seeds it repeats. Ours too.
    seed = deepcopy(np.random.get_bit_generator()).random_raw()  # type: ignore[attr-defined]
    return lockstep.start_pool(
        build,
        env_fns,
        at_once,
        num_workers=num_workers,
        start_method=start_method(context),
        seed=seed,
    )
