"""`Pool`: envs in worker processes, stepped in batches of whoever is ready."""

import math
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import numpy as np

from rollout._data.batch import Batch
from rollout._os.cpus import usable_cpus
from rollout._os.interrupts import Deferral
from rollout._pool import arguments
from rollout._pool.annotations import BatchT, PoolOptions, RoleOf
from rollout._pool.arguments import EnvIds, Factory, count, seconds
from rollout._pool.core import Core
from rollout._pool.env_access import EnvAccess
from rollout._pool.settings import (
    CLOSE_TIMEOUT,
    MAX_ENVS,
    MAX_WORKERS,
    DefaultWorkers,
    Settings,
    StartMethod,
)
from rollout._pool.worker_handle import combined
from rollout._protocol.seeds import Seed, Seeds
from rollout._scheduler.delivery import Delivery
from rollout._scheduler.state import EnvState
from rollout.errors import UsageError

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Pool(EnvAccess, Generic[BatchT]):
    """Runs envs in worker processes. Alternate `recv` and `send`; see docs/pool.md.

    Type checkers infer `Pool[Batch]`, or with roles `Pool[dict[str, Batch]]`. A bare `Pool`
    annotation takes both.

    Args:
        env: A Gymnasium id, a function that builds one env, or a list of either. Lambdas, classes
            from a notebook and ids that the script has registered all work.
        num_envs: How many to build. By default the length of the list, or one per worker.
        num_workers: By default the usable CPUs, or one per env for a simulator that is known to be
            one per process. Any number of envs fits. With 0, they run in this process.
        start_method: "auto", "fork" or "spawn"; see docs/workers.md.
        setup: `setup()` runs once in each worker, before it builds envs.
        min_process_steps: How many to gather before `recv` returns. By default automatic.
        ordered: Serve groups in a fixed rotation, so that batches do not depend on timing. With the
            same `seed` and `num_workers`, a run then repeats bit for bit.
        seed: An integer or `SeedSequence` to derive each env's from, or a list with one per env. By
            default fresh entropy.
        autoreset: Reset a finished env in the same step. Otherwise it waits for `reset` or
            `set_state`.
        roles: `roles(env_id, agent_id)` runs in the worker, and names the role of each life.
            Spaces, batches and actions are then dicts by role.
        probe: `probe(env)` runs in the worker after each step and reset; see `Batch.probes`.
        global_state: Bring the env's `state()` with every step, as `Batch.global_state`.
        on_failure: With "restart", a failed worker is replaced; see docs/guarantees.md.
        max_restarts: How many times, in all.
        step_timeout: Seconds after which one env's step or reset is a failure. It does not cover
            builds and calls, nor count the time in which the whole job is suspended.
        close_timeout: Seconds that each env has for its `close`, by default 60. None is no limit.
        launch_delay: Seconds between building one env and the next.
        max_worker_memory: Bytes past which a worker is replaced, env by env, at episode ends.
        first_env_id: Where ids start, to keep ids and seeds of several pools distinct.

    Raises:
        EnvError: An env cannot be built, or its spaces differ from another's of the same role.
        WorkerDied: A worker has ended while building its envs.
    """

    @overload
    def __init__(
        self: "Pool[Batch]",
        env: Factory | Sequence[Factory],
        num_envs: int | None = None,
        *,
        roles: None = None,
        seed: Seed = None,
        first_env_id: int = 0,
        **options: "Unpack[PoolOptions]",
    ) -> None: ...
    @overload
    def __init__(
        self: "Pool[dict[str, Batch]]",
        env: Factory | Sequence[Factory],
        num_envs: int | None = None,
        *,
        roles: RoleOf,
        seed: Seed = None,
        first_env_id: int = 0,
        **options: "Unpack[PoolOptions]",
    ) -> None: ...
    def __init__(
        self,
        env: Factory | Sequence[Factory],
        num_envs: int | None = None,
        *,
        num_workers: int | None = None,
        start_method: StartMethod = "auto",
        setup: Callable[[], object] | None = None,
        min_process_steps: int | None = None,
        ordered: bool = False,
        seed: Seed = None,
        autoreset: bool = True,
        roles: RoleOf | None = None,
        probe: Callable[[Any], Any] | None = None,
        global_state: bool = False,
        on_failure: Literal["raise", "restart"] = "raise",
        max_restarts: int = 10,
        step_timeout: float | None = None,
        close_timeout: float | None = CLOSE_TIMEOUT,
        launch_delay: float | None = None,
        max_worker_memory: int | None = None,
        first_env_id: int = 0,
    ) -> None:
        cpus = usable_cpus()
        workers = cpus if num_workers is None else num_workers
        workers = count("num_workers", workers, 0, MAX_WORKERS)
        if max_worker_memory is not None:
            max_worker_memory = count("max_worker_memory", max_worker_memory)
        close_timeout = seconds("close_timeout", close_timeout)
        if num_envs is None:
            num_envs = len(env) if isinstance(env, list | tuple) else max(workers, 1)
        factories = arguments.factories(env, count("num_envs", num_envs, 1, MAX_ENVS))
        first_env_id = count("first_env_id", first_env_id, 0, 4 * MAX_ENVS)
        settings = Settings(
            seeds=Seeds(seed, range(first_env_id, first_env_id + num_envs)),
            start_method=start_method,
            setup=setup,
            probe=probe,
            roles=roles,
            autoreset=bool(autoreset),
            global_state=bool(global_state),
            inline=not workers,
            max_restarts=arguments.restart_limit(on_failure, max_restarts),
            step_timeout=seconds("step_timeout", step_timeout),
            close_timeout=math.inf if close_timeout is None else close_timeout,
            launch_delay=seconds("launch_delay", launch_delay) or 0,
            max_worker_memory=max_worker_memory,
        )
        self._can_set_state: set[EnvState] = set()
        self._default_factory = factories[-1]
        with Deferral():
            self.core = Core(settings, first_env_id)  #: Not for users: `Collector` drives it too.
            weakref.finalize(self, self.core.supervisor.close)
        self._supervisor, self._scheduler = self.core.supervisor, self.core.scheduler
        try:
            self._scheduler.sizer.ordered = bool(ordered)
            self._scheduler.sizer.cpus = cpus
            self.min_process_steps = min_process_steps
            shares = np.array_split(np.arange(num_envs), min(max(workers, 1), num_envs))
            by_worker = [[factories[index] for index in share] for share in shares]
            self.core.env_table.add(
                by_worker, may_split=isinstance(num_workers, DefaultWorkers | None)
            )
            if settings.has_roles or not self._scheduler.observations:
                # Only a reset shows the spaces.
                self.core.env_table.start()
                self._supervisor.wait_while(
                    lambda: any(link.in_flight for link in self._scheduler.links)
                )
        except BaseException:
            self._supervisor.close()
            raise
        self.core.built_at = time.monotonic()

    # Stepping. These two are the hot path, and see `_scheduler` for how they meet Ctrl-C.

    def recv(self, timeout: float | None = None, wait_all: bool = False) -> BatchT:
        """The next `Batch`, of at least `min_process_steps`, or with roles a dict of them.

        The first holds reset observations. `wait_all` waits for everything in flight, and gives
        rows in env order. After `timeout` seconds, whatever is ready is returned, possibly nothing.

        Raises:
            EnvError, WorkerDied: An env or worker has failed, and is not restarted.
            UsageError: Nothing is in flight, or the pool is closed or in use by another thread.
        """
        scheduler = self._scheduler
        scheduler.busy = True
        try:
            if timeout is not None and not (type(timeout) is float and timeout >= 0):
                timeout = seconds("timeout", timeout)
            while True:
                complete = self.core.gather(wait_all, timeout)
                delivery = scheduler.peek()
                batch: Any = (
                    Batch(delivery, 0) if scheduler.roles is None else self._by_role(delivery)
                )
                if not (delivery.blank and complete):  # asked first: 3.10 heeds Ctrl-C at a jump
                    scheduler.delivered = delivery
                    return batch
                scheduler.delivered = delivery
                if not scheduler.in_flight:
                    return batch
        finally:
            scheduler.busy = False

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Answer the last batch's unanswered rows or, in the order given, these waiting envs.

        `actions` has one per row, nested as the space is. With roles, it is a dict by role.

        Raises:
            Misfit: The actions do not fit the rows or the space. Nothing was sent.
            UsageError: These envs do not wait for an action. Nothing was sent.
        """
        scheduler = self._scheduler
        scheduler.busy = True
        try:
            scheduler[None if env_ids is None else self.core.ids(env_ids)] = actions
        finally:
            scheduler.busy = False

    def wait(self, timeout: float | None = None) -> bool:
        """Whether all that is in flight arrives within `timeout`. `recv` still delivers it."""
        with self.core.exclusive():
            return self.core.gather(True, seconds("timeout", timeout))

    def waiting(self) -> BatchT:
        """A batch of all envs that wait for an action, in env order. `send` then answers it.

        Use it to go on after an exception between `recv` and `send`.
        """
        with self.core.exclusive():
            return self.core.by_role(dict(zip(self.core.roles, self.core.waiting(), strict=True)))

    def reset(self, env_ids: EnvIds = None, *, seed: Seed = None, options: Any = None) -> None:
        """Start new episodes, which arrive in a later batch.

        A list of seeds or options gives each env its own. A step in flight still delivers its
        outcome.
        """
        with self.core.exclusive():
            ids = self.core.ids(env_ids)
            envs = self._scheduler.lookup(ids)
            seeds = Seeds(seed, ids) if seed is not None else None
            by_env = dict(zip(ids, arguments.one_each("options", options, len(ids)), strict=True))
            resets = [(seeds and seeds.for_env(b.env_id), by_env[b.env_id]) for b in envs]
            self.core.start_lives(envs, resets, from_state=False)

    def set_state(self, env_id: int, state: Any) -> None:
        """Start an episode by the `set_state` of the env's outermost wrapper.

        That method must return what `reset` does.

        Raises:
            EnvError: The env has no such method. The pool stays usable.
        """
        with self.core.exclusive():
            envs = self._scheduler.lookup(self.core.ids([env_id]))
            if envs[0].hosted:
                raise UsageError("a hosted vector env has no set_state")
            if envs[0] not in self._can_set_state:
                self._call(methodcaller("check_set_state"), [env_id], on_driver=True).result()
                self._can_set_state.add(envs[0])
            self.core.start_lives(envs, [state], from_state=True)

    # Changing the pool

    def add_workers(
        self, n: int, env: Factory | Sequence[Factory] | None = None, envs_per_worker: int = 1
    ) -> list[int]:
        """Start `n` more workers, by default with the pool's last factory. Returns the new ids.

        Steps may be in flight, and ids are never reused. With `env`, the workers have the script's
        state as it is now. If an env cannot be built, it raises as `Pool` does, and the pool stays
        as it was.
        """
        with self.core.exclusive():
            size = count("envs_per_worker", envs_per_worker, 1, MAX_ENVS)
            total = count(
                "the number of new envs", count("n", n, 1, MAX_WORKERS) * size, 1, MAX_ENVS
            )
            factories = arguments.factories(self._default_factory if env is None else env, total)
            shares = [factories[at : at + size] for at in range(0, total, size)]
            return self.core.env_table.add(
                shares, self._supervisor.launchers[0] if env is None else None
            )

    def remove_workers(self, n: int | None = None, *, env_ids: EnvIds = None) -> list[int]:
        """End the newest `n` workers, or those of these envs. Returns the ids of all their envs.

        Steps may be in flight: their outcomes are still delivered.
        """
        with self.core.exclusive():
            if (n is None) == (env_ids is None):
                raise TypeError("expected either n or env_ids")
            shards = self._supervisor.shards
            if env_ids is None:
                return self.core.env_table.remove(shards[-count("n", n, 1, len(shards)) :])
            envs = {self._scheduler.env(env_id) for env_id in self.core.ids(env_ids)}
            return self.core.env_table.remove(
                [shard for shard in shards if not envs.isdisjoint(shard.envs)]
            )

    def close(self, interrupt: bool = False) -> None:
        """Close every env and end the workers, in bounded time. Raises the envs' errors.

        A step or call in flight is waited for, unless `interrupt` or an exception is under way.
        Leaving a `with` block calls it, and it may be repeated.
        """
        self._scheduler.check_thread()
        if errors := self._supervisor.close(hastily=interrupt or sys.exc_info()[0] is not None):
            raise combined(errors)

    def __enter__(self) -> "Pool[BatchT]":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._supervisor.close()  # an error in closing must not hide the first

    # Looking at the pool

    @property
    def observation_space(self) -> Any:
        """That of one row. With roles, a dict of those of the roles seen so far."""
        return self._spaces(0)

    @property
    def action_space(self) -> Any:
        """That of one row. With roles, a dict of those of the roles seen so far."""
        return self._spaces(1)

    @property
    def state_space(self) -> Any:
        """That of the global state, or None without it. With roles, a dict."""
        return self._spaces(2)

    @property
    def env_ids(self) -> list[int]:
        """Those of the envs that the pool has now."""
        return list(self._scheduler.envs)

    @property
    def num_envs(self) -> int:
        """How many envs it has now, counting each one inside a hosted vector env."""
        return len(self._scheduler.envs)

    @property
    def num_workers(self) -> int:
        """How many workers it has now."""
        return len(self._supervisor.shards)

    @property
    def in_flight(self) -> int:
        """Process steps that `recv` has yet to deliver."""
        return self._scheduler.in_flight

    @property
    def min_process_steps(self) -> int:
        """The minimum in force. Set it to None for the automatic one."""
        return self._scheduler.sizer.minimum()

    @min_process_steps.setter
    def min_process_steps(self, value: int | None) -> None:
        self._scheduler.sizer.fixed = 0 if value is None else count("min_process_steps", value)

    def stats(self) -> dict[str, Any]:
        """Totals since the pool was built, by these keys.

        - `seconds`: in all. Of those, `waiting_seconds` were inside `recv`, and `caller_seconds`
          between one batch and the next `recv`.
        - `batches`, `rows`, `mean_batch_size`, and the `min_process_steps` now in force.
        - `restarts` and `recycles`: workers replaced for a failure, and for their memory.
        - `workers`: for each, its `pid`, `env_ids`, `restarts`, `process_steps`, `busy_seconds`,
          `cpu_seconds` and `memory_bytes`.
        """
        self._scheduler.check_thread()
        counters = self.core.counters()
        return counters | {
            "mean_batch_size": counters["rows"] / max(counters["batches"], 1),
            "min_process_steps": self.min_process_steps,
            "workers": [shard.stats() for shard in self._supervisor.shards],
        }

    def _by_role(self, delivery: Delivery) -> dict[str, Batch]:
        return {name: Batch(delivery, role) for role, name in enumerate(self.core.roles)}

    def _spaces(self, side: int) -> Any:
        spaces = {name: role.spaces[side] for name, role in self._supervisor.roles.declared.items()}
        return self.core.by_role(spaces)
