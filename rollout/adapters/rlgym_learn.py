"""rlgym-learn's `EnvProcessInterface` over a `Pool`, and its coordinator running on that."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from operator import methodcaller
from types import GenericAlias
from typing import Any

import rlgym_learn
from rlgym_learn import EnvAction, EnvCloseReason, learning_coordinator

from rollout._pool.pool import Pool
from rollout.adapters.rlgym_learn_driver import MatchDriver
from rollout.adapters.rlgym_learn_serdes import Serdes
from rollout.adapters.rlgym_learn_state import CallerState
from rollout.errors import EnvError, WorkerFailure

__all__ = ["EnvProcessInterface", "LearningCoordinator"]

_SPARE_RESTARTS = 10


class LearningCoordinator(rlgym_learn.LearningCoordinator):
    """rlgym-learn's own coordinator, with its envs in a `Pool`."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # It takes the class from its module, and has no argument for it.
        stock = learning_coordinator.EnvProcessInterface
        vars(learning_coordinator)["EnvProcessInterface"] = EnvProcessInterface
        try:
            super().__init__(*args, **kwargs)
        finally:
            vars(learning_coordinator)["EnvProcessInterface"] = stock


class EnvProcessInterface:
    """Takes the place of rlgym-learn's class, with one env per process as there."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]
    _pool: Pool  # from `init_processes` on

    def __init__(
        self,
        build_env_fn: Callable[[], Any],
        serde_types: Any,
        min_frac_process_responses_per_collection: float,
        flinks_folder: str,
        shm_buffer_size: int,
        seed: int,
        recalculate_agent_id_every_step: bool,
    ) -> None:
        serdes = Serdes.of(serde_types, shm_buffer_size)
        self._driver = partial(MatchDriver, build_env_fn, serdes, recalculate_agent_id_every_step)
        self._state = CallerState(serdes)
        self._fraction = min_frac_process_responses_per_collection
        self._seeds = count(seed)
        self._staying: list[int] = []
        self._deleted: set[int] = set()  # they close when their last reply is in
        self._deferred: list[int] = []
        self._launching = False
        self._last_batch: list[int] = []

    @property
    def n_procs(self) -> int:
        return len(self._staying)

    def init_processes(
        self,
        n_processes: int,
        spawn_delay: float | None = None,
        render: bool = False,
        render_delay: float | None = None,
    ) -> dict[int, dict[Any, tuple[Any, Any]]]:
        """Start the envs, and return each agent's spaces by env id. The first env may render."""
        delays = [(render_delay or 0) if render and not at else None for at in range(n_processes)]
        self._pool = Pool(
            [partial(self._driver, next(self._seeds), delay) for delay in delays],
            num_workers=n_processes,
            launch_delay=spawn_delay,
            on_failure="restart",  # so that one crash does not end the other envs
            max_restarts=n_processes + _SPARE_RESTARTS,
        )
        try:
            self._register(self._pool.env_ids)
            for env_id, failure in self._receive(wait_all=True).items():
                raise EnvError(f"env {env_id} failed to start:\n{failure}", [env_id], "build")
        except BaseException:
            self.cleanup()
            raise
        spaces = self._state.spaces.copy()
        self._state.spaces.clear()
        return spaces

    def add_processes(self, n_processes: int, spawn_delay: float | None = None) -> None:
        """Their spaces and first observations come with a later collect."""
        for size in [1] * n_processes if spawn_delay else [n_processes]:
            drivers = [partial(self._driver, next(self._seeds), None) for _ in range(size)]
            self._register(self._pool.add_workers(size, drivers))
            time.sleep(spawn_delay or 0)

    def delete_process(self) -> None:
        """End the newest env. The timesteps of a step that it is taking are still delivered."""
        if self._staying:
            env_id = self._staying.pop()
            self._deleted.add(env_id)
            self._set_fraction(self._fraction)
            if not self._state.is_in_flight(env_id):
                self._close(env_id, EnvCloseReason.DELETED)

    def increase_min_frac_process_responses_per_collection(self) -> float:
        return self._set_fraction(min(1, (self._pool.min_process_steps + 1) / max(self.n_procs, 1)))

    def decrease_min_frac_process_responses_per_collection(self) -> float:
        return self._set_fraction((self._pool.min_process_steps - 1) / max(self.n_procs, 1))

    def send_env_actions(self, env_actions: dict[int, Any]) -> None:
        """Send each env its command. If one is wrong, none is sent."""
        for env_id in self._state.send(env_actions, self._send):
            if isinstance(env_actions[env_id], EnvAction.CLOSE):
                self._close(env_id, EnvCloseReason.CLOSE_SENT)
                continue
            self._deferred.append(env_id)
            if isinstance(env_actions[env_id], EnvAction.ENV_SPACES):
                try:
                    [spaces] = self._pool.apply(methodcaller("spaces"), env_id)
                except WorkerFailure as error:
                    self._close(env_id, EnvCloseReason.EXCEPTION, str(error))
                else:
                    self._state.note_spaces(env_id, spaces)

    def collect_env_responses(
        self, prev_env_obs_data_dict: dict[int, Any], prev_env_state_info_dict: dict[int, Any]
    ) -> tuple[Any, ...]:
        """The count of timesteps, then by env: closes, observations, timesteps, states, spaces."""
        state = self._state
        while not state.obs and (self._launching or self._pool.in_flight):
            for env_id, failure in self._receive().items():
                self._close(env_id, EnvCloseReason.EXCEPTION, failure)
            if self._deleted:
                for env_id in self._deleted.intersection(state.obs):
                    self._close(env_id, EnvCloseReason.DELETED)
            if self._deferred:
                break
        while self._deferred:
            env_id = self._deferred.pop(0)
            state.repeat(env_id, prev_env_obs_data_dict[env_id], prev_env_state_info_dict[env_id])
        return state.respond()

    def cleanup(self) -> None:
        self._staying.clear()
        try:
            if hasattr(self, "_pool"):
                self._pool.close()
        except EnvError as error:  # the coordinator has yet to clean up the controller
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)

    def _send(self, commands: list[Any], env_ids: list[int]) -> None:
        self._pool.send(commands, None if env_ids == self._last_batch else env_ids)

    def _receive(self, wait_all: bool = False) -> dict[int, str | None]:
        batch = self._pool.recv(None, wait_all)
        self._launching = False
        self._last_batch = batch.env_id.tolist()
        return self._state.take_in(self._last_batch, batch.obs.tolist())

    def _register(self, env_ids: list[int]) -> None:
        for env_id in env_ids:
            self._state.add(env_id)
        self._staying += env_ids
        self._launching = True  # the pool resets them at its next recv
        self._set_fraction(self._fraction)

    def _close(self, env_id: int, reason: Any, failure: str | None = None) -> None:
        self._state.close(env_id, reason)
        self._deleted.discard(env_id)
        self._deferred = [other for other in self._deferred if other != env_id]
        self._staying = [other for other in self._staying if other != env_id]
        self._set_fraction(self._fraction)
        try:
            self._pool.remove_workers(env_ids=env_id)
        except EnvError as error:
            failure = failure or str(error)
        if failure:
            message = f"env {env_id} failed and was closed:\n{failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _set_fraction(self, fraction: float) -> float:
        self._fraction = float(fraction)
        self._pool.min_process_steps = max(1, int(fraction * self.n_procs + 0.5))
        return self._fraction
