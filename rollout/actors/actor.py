"""What runs in each actor, and the messages that it gets and gives."""

from collections.abc import Callable, Container, Iterator, Mapping
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rollout._collect.act import Act
from rollout._collect.evaluation import reset_after_evaluation
from rollout._data.batch import Batch
from rollout._pool.pool import Pool
from rollout._protocol.seeds import Seeds
from rollout.actors.access import Access, RunningAccess
from rollout.actors.call_thread import CallThread, Halted
from rollout.actors.noise import reseed
from rollout.actors.spec import ActorSpec, Launch, RunSeed, unpack_policy
from rollout.errors import Misfit, WorkerFailure

VERSION_KEY = "policy_version"
_ACCESS_SECONDS = 0.01  # that an idle actor waits for its envs, before it looks for other calls


@dataclass(frozen=True)
class Version:
    """The policy that a call is to use. It goes with each call, so a replacement gets it too."""

    number: int = 0  # it only rises
    label: int = 0  # as users know it, which a resumed run takes from its state
    policy: tuple[int, Any] = 0, None  # the version that replaced the spec's, and a reference
    since: Mapping[Any, int] = field(default_factory=dict)  # by role: when its policy was new
    # By role or None: the version that brought them, and a reference.
    weights: Mapping[Any, tuple[int, Any]] = field(default_factory=dict)


class Reply(NamedTuple):
    value: Any
    stats: dict[str, Any]
    spaces: tuple[Any, ...] | None  # only when the roles have changed


class Restarted(Exception):
    """This actor's process is a new one, so its pool is gone."""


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
    """Calls run one by one, in order, but each of the `GROUPS` has a thread of its own."""

    GROUPS: ClassVar = dict.fromkeys(("ping", "halt", "progress"), "control") | {"access": "access"}

    def __init__(self, thread: CallThread) -> None:
        self._pool: Pool | None = None
        self._thread = thread
        self._serial = 0  # of the running call
        self._halted = -1  # calls up to this serial stop, even if an env or policy hangs
        self._progress: dict[int, Reply] = {}  # of the latest evaluation, by its serial
        self._access: RunningAccess | None = None
        self._closing = False

    def _fetch(self, reference: Any) -> Any:
        """What the supervisor has `put`."""
        raise NotImplementedError

    def _build(self, spec: Any, launch: Launch) -> tuple[ActorSpec, Pool]:
        """From what the supervisor sends for a spec."""
        raise NotImplementedError

    def ping(self) -> bool:
        """Whether it is closing its envs."""
        return self._closing

    def halt(self, serial: int) -> None:
        self._halted = max(self._halted, serial)

    def progress(self, serial: int) -> Reply | None:
        return self._progress.get(serial)

    def start(self, spec: Any, launch: Launch, kept: list[Access]) -> Reply:
        """The reply has a result with no rows."""
        self.close()  # an actor that was only out of reach still has its pool
        return self._thread.run(partial(self._start, spec, launch, kept))

    def access(self, access: Access | None) -> Reply:
        """Runs between two batches, or while the actor is idle. None asks only for the stats."""
        if self._pool is None:
            raise Restarted
        reply = partial(self._reply, spaces=False)
        self._access = running = RunningAccess(access, self._pool, reply)
        while not running.outcome.done():
            idle = self._thread.submit(partial(running.advance, _ACCESS_SECONDS))
            futures.wait([idle, running.outcome], return_when=futures.FIRST_COMPLETED)
            idle.cancel()
        self._access = None
        return running.outcome.result()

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
            self._thread.run_past_policy(partial(self._close, self._pool))

    def _close(self, pool: Pool) -> None:
        try:
            self._closing = True
            pool.close(interrupt=True)
        finally:
            self._closing = False

    def _start(self, sent: Any, launch: Launch, kept: list[Access]) -> Reply:
        self._launch = launch
        spec, pool = self._build(sent, launch)
        self._pool = pool
        for access in kept:
            access.send(pool).result()
        self._wrapped = _Wrapped(self._act, spec.make_policy(pool, launch))
        pool.core.check_spaces(self._wrapped.policies)
        self._collector = spec.make_collector(pool, self._wrapped.for_collector())
        self._collector.heed = self._heed
        self._version = Version()
        self._roles_sent: Any = None
        self._collector._loop.finish()  # or `flush` would start the envs
        return self._reply(self._collector.flush())

    def _run(self, serial: int, version: Version, method: str, arguments: dict[str, Any]) -> Reply:
        self._serial = serial
        self._check_halt()
        if method == "flush":
            return self._reply(self._flush())
        self._adopt(version)
        own: dict[str, Callable[..., Any]] = {"evaluate": self._evaluate, "resume": self._resume}
        return self._reply((own.get(method) or getattr(self._collector, method))(**arguments))

    def _resume(self, seed: RunSeed, own_seed: np.random.SeedSequence, saved: Any) -> None:
        """Go on with the `saved` episodes, or start new ones. The learner sees to the rest."""
        now = self._collector.state_dict()
        state = saved or now | {"seeds": Seeds(seed, []).state_dict()}
        no_calls: dict[int, list[int]] = {env_id: [] for env_id in now["calls_by_env"]}
        self._collector.load_state_dict(
            state | {"counters": now["counters"], "calls_by_env": no_calls}
        )
        self._launch = self._launch._replace(own_seed=own_seed)
        reseed(self._wrapped.policies, own_seed)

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
        had = self._version.number
        if version.policy[0] > had:
            policy = unpack_policy(self._fetch(version.policy[1]), self._launch, version.number)
            same = [role for role, since in version.since.items() if since <= had]
            self._wrapped.replace(policy, same)
            self._collector.policy = self._wrapped.for_collector()
        for role, (number, weights) in version.weights.items():
            if number > had:
                self._wrapped.policies[role].set_weights(self._fetch(weights))
        self._version = version

    def _act(self, policy: Callable[[Batch], Any], batch: Batch) -> Act:
        versions = np.empty(len(batch), np.int64)
        versions.fill(self._version.label)
        act = self._thread.decide(policy, batch, self._collector.pool)
        if not isinstance(act, Act):
            return Act(act, {VERSION_KEY: versions})
        extras = {} if act.extras is None else act.extras
        if not isinstance(extras, (dict, Mapping)):
            return act  # for the collector to refuse
        if VERSION_KEY in extras:
            raise Misfit(f"the key {VERSION_KEY!r} is taken by the actors").within("extras")
        return Act(act.action, {**extras, VERSION_KEY: versions}, act.state)

    def _heed(self) -> None:
        self._check_halt()
        if (running := self._access) is not None:
            running.advance(0)

    def _check_halt(self) -> None:
        if self._serial <= self._halted:
            raise Halted

    def _reply(self, value: Any, spaces: bool = True) -> Reply:
        pool = self._collector.pool
        observation_space = pool.observation_space
        roles = list(observation_space) if isinstance(observation_space, dict) else []
        if not spaces or roles == self._roles_sent:
            return Reply(value, pool.stats(), None)
        self._roles_sent = roles
        return Reply(value, pool.stats(), (observation_space, pool.action_space, pool.state_space))
