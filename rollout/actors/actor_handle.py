"""One actor as the learner knows it: its seeds, and its calls in the order they were sent."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout._pool.worker_handle import envs_in_words
from rollout.actors import merge
from rollout.actors.access import Access, keep
from rollout.actors.actor import Reply, Version
from rollout.actors.spec import Launch, RunSeed, words_of
from rollout.errors import EnvError

_MOST_NAMES = 20


class Lost(Exception):
    """The actor is gone, and with it the results that had not reached the learner."""

    def __init__(self, how: str, exitcode: int | None = None) -> None:
        super().__init__(how, exitcode)
        self.how, self.exitcode = how, exitcode


class ActorTraceback(Exception):
    pass


@dataclass(eq=False)
class Call:
    reference: Any  # None once `value` has come
    value: Any = None  # until then, an evaluation's progress

    @property
    def pending(self) -> bool:
        return self.reference is not None


@dataclass(eq=False)
class AccessCall(Call):
    """If its actor is lost first, it goes to the replacement."""

    access: Access | None = None
    error: Exception | None = None


class ActorHandle:
    def __init__(self, index: int) -> None:
        self.index = index
        self.calls: deque[Call] = deque()
        self.accesses: deque[AccessCall] = deque()  # those that are pending
        self.unkept: dict[str, None] = {}  # the names of calls that a replacement would not get
        self.no_rows: Any = None
        self.env_ids: list[int] = []
        self.started = False
        self.stats: dict[str, Any] = {}
        self.spaces: tuple[Any, ...] = None, None, None
        self._earlier_stats: dict[str, Any] = {}
        self.kept: list[Access] = []
        self._launches = self._serial = 0

    def __str__(self) -> str:
        envs = f" ({envs_in_words(self.env_ids)})" if self.env_ids else ""
        return f"actor {self.index}{envs}"

    def send(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Actor`. Returns a reference to the answer."""
        raise NotImplementedError

    def get(self, reference: Any) -> Any:
        """An answer that is ready. Raises what the actor did, or `Lost`."""
        raise NotImplementedError

    def start(self, spec: Any, seed: RunSeed, first_env_id: int) -> Call:
        fresh, own = self.new_seeds(seed)
        launch = Launch(first_env_id, fresh if self.env_ids else seed, own)
        self._earlier_stats = self.stats
        return Call(self.send("start", spec, launch, self.kept))

    def new_seeds(self, seed: RunSeed) -> list[np.random.SeedSequence]:
        """For its envs and for its policy, from the run's."""
        key = self.index, self._launches
        self._launches += 1
        return np.random.SeedSequence(words_of(seed), spawn_key=key).spawn(2)

    def resume(self, started: Call, env_ids: list[int]) -> None:
        self.env_ids, self.no_rows, self.started = env_ids, started.value, True
        for call in self.accesses:
            call.reference = self.send("access", call.access)

    def submit(self, version: Version, method: str, arguments: dict[str, Any]) -> None:
        self._serial += 1
        self.calls.append(Call(self.send("run", self._serial, version, method, arguments)))

    def access(self, access: Access | None) -> AccessCall:
        self.accesses.append(AccessCall(self.send("access", access), access=access))
        return self.accesses[-1]

    def flush(self) -> None:
        self.submit(Version(), "flush", {})

    def halt(self) -> None:
        """Stop the calls sent so far."""
        self.send("halt", self._serial)

    def resolve(self, call: Call) -> None:
        """Take in a call that is ready, or drop it and raise what the actor did."""
        if isinstance(call, AccessCall):
            return self._resolve_access(call)
        try:
            reply: Reply = self.get(call.reference)
        except BaseException:
            self.calls = deque(other for other in self.calls if other is not call)
            raise
        call.reference = None
        self.note(call, reply)

    def ask_progress(self) -> Any:
        return self.send("progress", self._serial)

    def note(self, call: Call, reply: Reply) -> None:
        call.value = reply.value
        stats = merge.continued_stats(self._earlier_stats, reply.stats)
        if stats["seconds"] >= self.stats.get("seconds", 0):  # replies are not read in order
            self.stats = stats
        self.spaces = reply.spaces or self.spaces

    def abandon(self) -> None:
        """Give up the calls that have not come back. They may have run, so none is repeated."""
        self.halt()
        self.started = False
        self.calls = deque(call for call in self.calls if not call.pending)

    def _resolve_access(self, call: AccessCall) -> None:
        """Its error is for whoever has made the call."""
        done = call.access
        try:
            self.note(call, self.get(call.reference))
        except Lost:
            raise
        except Exception as error:
            call.error = error
            failed = error.env_ids if isinstance(error, EnvError) and error.phase == "call" else []
            done = done.without(failed) if done and failed else None
        call.reference = None
        self.accesses.remove(call)
        if done and done.effect and done.effect.kept:
            keep(self.kept, done)
        elif done and done.jobs and done.effect and len(self.unkept) < _MOST_NAMES:
            self.unkept[done.effect.name] = None
