"""What runs in each Ray actor, and the messages that it gets and gives."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import ray

from rollout._collect.evaluation import reset_after_evaluation
from rollout._collect.policy_runner import Act
from rollout._data.batch import Batch
from rollout._pool.pool import Pool
from rollout.errors import Misfit, WorkerFailure
from rollout.ray.call_thread import CallThread, Halted
from rollout.ray.spec import Launch, PackedSpec, unpack_policy

VERSION_KEY = "policy_version"


@dataclass(frozen=True)
class Version:
    """The policy that a call is to use. It goes with each call, so a replacement gets it too."""

    number: int = 0
    policy: Any = None  # a reference to a packed policy that replaces the spec's
    since: Mapping[Any, int] = field(default_factory=dict)  # by role: when its policy was new
    weights: Mapping[Any, Any] = field(default_factory=dict)  # references, by role or None


class Reply(NamedTuple):
    value: Any
    stats: dict[str, Any]
    spaces: tuple[Any, Any] | None  # only when the roles have changed


class Restarted(Exception):
    """Ray has restarted this actor, so its pool is gone."""


class _Wrapped(Mapping[Any, Any]):
    """A view, since policies by role may gain a role in mid-run.

    The collector keeps a role's recurrent state as long as it gets the same function from this.
    """

    def __init__(self, wrapper: Callable[..., Act], policy: Any) -> None:
        self._wrapper = wrapper
        self._has_roles = isinstance(policy, Mapping)
        self._wrapped: dict[Any, Any] = {}
        self.replace(policy, ())

    def replace(self, policy: Any, same_roles: Container[Any]) -> None:
        self.policies = policy if self._has_roles else {None: policy}
        self._wrapped = {role: each for role, each in self._wrapped.items() if role in same_roles}

    def for_collector(self) -> Any:
        return self if self._has_roles else self[None]

    def __getitem__(self, role: Any) -> Any:
        if role not in self._wrapped:
            self.policies[role]  # raises if there is none
            self._wrapped[role] = lambda batch: self._wrapper(self.policies[role], batch)
        return self._wrapped[role]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.policies)

    def __len__(self) -> int:
        return len(self.policies)


class Actor:
    """Calls run one by one, in order. Those of the group "control" have a thread of their own."""

    def __init__(self) -> None:
        self._pool: Pool | None = None
        self._thread = CallThread()
        self._serial = 0  # of the running call
        self._halted = -1  # calls up to this serial stop, even if an env or policy hangs
        self._progress: dict[int, Reply] = {}  # of the latest evaluation, by its serial

    @ray.method(concurrency_group="control", max_task_retries=-1)
    def ping(self) -> None:
        """Answers once Ray has placed or restarted the actor."""

    @ray.method(concurrency_group="control")
    def halt(self, serial: int) -> None:
        self._halted = max(self._halted, serial)

    @ray.method(concurrency_group="control")
    def progress(self, serial: int) -> Reply | None:
        return self._progress.get(serial)

    def start(self, packed_spec: PackedSpec, launch: Launch) -> Reply:
        self.close()  # an actor that was only out of reach still has its pool
        return self._thread.run(partial(self._start, packed_spec, launch))

    def run(self, serial: int, version: Version, method: str, arguments: dict[str, Any]) -> Reply:
        """One call of the collector. If it is halted, the collector keeps its rows for `flush`."""
        if self._pool is None:
            raise Restarted
        work = partial(self._run, serial, version, method, arguments)
        try:
            if method == "flush":
                return self._thread.run_past_policy(work)
            return self._thread.run(work, lambda: serial <= self._halted)
        except Halted:
            return self._thread.run_past_policy(partial(self._reply, None))

    def close(self) -> None:
        """The collector keeps its rows, and `flush` then waits for nothing."""
        if self._pool is not None:
            self._thread.run_past_policy(partial(self._pool.close, interrupt=True))

    def _start(self, packed_spec: PackedSpec, launch: Launch) -> Reply:
        self._launch = launch
        spec = packed_spec.unpack()
        self._pool = pool = spec.make_pool(seed=launch.seed, first_env_id=launch.first_env_id)
        self._wrapped = _Wrapped(self._act, spec.make_policy(pool, launch))
        self._collector = spec.make_collector(pool, self._wrapped.for_collector())
        self._collector.heed = self._check_halt
        self._version = Version()
        self._roles_sent: Any = None
        return self._reply(None)

    def _run(self, serial: int, version: Version, method: str, arguments: dict[str, Any]) -> Reply:
        self._serial = serial
        self._check_halt()
        if method == "flush":
            return self._reply(self._flush())
        self._adopt(version)
        call = self._evaluate if method == "evaluate" else self._collector.collect
        return self._reply(call(**arguments))

    def _flush(self) -> Any:
        try:
            return self._collector.flush()
        except WorkerFailure:  # the pool raises it again at the next call; the rows come first
            return self._collector.flush()

    def _evaluate(self, episodes: int, seed: Any) -> Any:
        def note(so_far: Any) -> None:
            self._progress = {self._serial: Reply(so_far, self._collector.pool.stats(), None)}

        if episodes:
            return self._collector.evaluate(episodes, seed, watch=note)
        pool = self._collector.pool
        pool.reset(seed=seed)  # as `evaluate` does to envs that get none of its episodes
        reset_after_evaluation(pool, seed)
        return None

    def _adopt(self, version: Version) -> None:
        if version.number == self._version.number:
            return
        if version.policy != self._version.policy:
            policy = unpack_policy(ray.get(version.policy), self._launch, version.number)
            same = [role for role, since in version.since.items() if since <= self._version.number]
            self._wrapped.replace(policy, same)
            self._collector.policy = self._wrapped.for_collector()
        for role, weights in version.weights.items():
            self._wrapped.policies[role].set_weights(ray.get(weights))
        self._version = version

    def _act(self, policy: Callable[[Batch], Any], batch: Batch) -> Act:
        versions = np.empty(len(batch), np.int64)
        versions.fill(self._version.number)
        act = self._thread.decide(policy, batch, self._collector.pool)
        if not isinstance(act, Act):
            return Act(act, {VERSION_KEY: versions})
        extras = {} if act.extras is None else act.extras
        if not isinstance(extras, Mapping):
            return act  # for the collector to refuse
        if VERSION_KEY in extras:
            raise Misfit(f"the key {VERSION_KEY!r} is taken on a cluster").within("extras")
        return Act(act.action, {**extras, VERSION_KEY: versions}, act.state)

    def _check_halt(self) -> None:
        if self._serial <= self._halted:
            raise Halted

    def _reply(self, value: Any) -> Reply:
        pool = self._collector.pool
        observation_space = pool.observation_space
        roles = list(observation_space) if isinstance(observation_space, dict) else []
        spaces = None if roles == self._roles_sent else (observation_space, pool.action_space)
        self._roles_sent = roles
        return Reply(value, pool.stats(), spaces)
