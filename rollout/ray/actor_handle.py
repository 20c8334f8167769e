"""One actor as the driver knows it: its seeds, and its calls in the order they were sent."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from ray import exceptions

from rollout._pool.worker_handle import envs_in_words
from rollout.ray import merge
from rollout.ray.actor import Actor, Reply, Restarted, Version
from rollout.ray.spec import Launch, PackedSpec, RunSeed

_LOSSES = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,  # a result that was on a node when it died
    exceptions.NodeDiedError,
    exceptions.OutOfMemoryError,
)
_RemoteActor = ray.remote(concurrency_groups={"control": 1})(Actor)  # type: ignore[call-overload]


class Lost(Exception):
    """The actor is gone, and with it the results that had not reached the driver."""


@dataclass
class Call:
    reference: Any  # None once `value` has come
    value: Any = None  # until then, an evaluation's progress

    @property
    def pending(self) -> bool:
        return self.reference is not None


class ActorHandle:
    def __init__(self, index: int, options: dict[str, Any]) -> None:
        self.index = index
        self.handle: Any = _RemoteActor.options(**options).remote()
        self.calls: deque[Call] = deque()
        self.env_ids: list[int] = []
        self.started = False
        self.stats: dict[str, Any] = {}
        self.spaces: tuple[Any, Any] = (None, None)
        self._earlier_stats: dict[str, Any] = {}
        self._launches = self._serial = 0

    def __str__(self) -> str:
        envs = f" ({envs_in_words(self.env_ids)})" if self.env_ids else ""
        return f"actor {self.index}{envs}"

    def start(self, packed_spec: PackedSpec, seed: RunSeed, first_env_id: int) -> Call:
        root = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        key = self.index, self._launches
        fresh, own = np.random.SeedSequence(root.generate_state(4), spawn_key=key).spawn(2)
        launch = Launch(first_env_id, fresh if self._launches else seed, own)
        self._launches += 1
        self._earlier_stats = self.stats
        return Call(self.handle.start.remote(packed_spec, launch))

    def submit(self, version: Version, method: str, arguments: dict[str, Any]) -> None:
        self._serial += 1
        self.calls.append(Call(self.handle.run.remote(self._serial, version, method, arguments)))

    def flush(self) -> None:
        self.submit(Version(), "flush", {})

    def halt(self) -> None:
        """Stop the calls sent so far."""
        self.handle.halt.remote(self._serial)

    def resolve(self, call: Call) -> None:
        """Take in a call that is ready, or drop it and raise what the actor did."""
        try:
            reply: Reply = self.get(call.reference)
        except Exception:
            self.calls = deque(other for other in self.calls if other is not call)
            raise
        call.reference = None
        self.note(call, reply)

    def ask_progress(self) -> Any:
        return self.handle.progress.remote(self._serial)

    def note(self, call: Call, reply: Reply) -> None:
        call.value = reply.value
        self.stats = merge.continued_stats(self._earlier_stats, reply.stats)
        self.spaces = reply.spaces or self.spaces

    def get(self, reference: Any) -> Any:
        try:
            return ray.get(reference)
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, Restarted):
                raise Lost("its process ended between calls") from None
            raise error.cause from _Traceback(f"in {self}\n{error}")
        except _LOSSES as error:
            raise Lost(str(error)) from None

    def abandon(self) -> None:
        """Give up the calls that have not come back. They may have run, so none is repeated."""
        self.halt()
        self.started = False
        self.calls = deque(call for call in self.calls if not call.pending)


class _Traceback(Exception):
    pass
