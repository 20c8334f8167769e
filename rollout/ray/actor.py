"""An actor as Ray runs it, and its handle."""

import threading
from typing import Any

import ray
from ray import exceptions

from rollout._codec import codecs
from rollout._codec.pickling import Packed
from rollout._inheritance import registry
from rollout._pool.arguments import packed
from rollout._pool.pool import Pool
from rollout.actors.access import Access
from rollout.actors.actor import Actor, Reply, Restarted
from rollout.actors.actor_handle import ActorHandle, ActorTraceback, Lost
from rollout.actors.call_thread import CallThread
from rollout.actors.spec import ActorSpec, Launch

_LOSSES = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,  # a result that was on a node when it died
    exceptions.NodeDiedError,
    exceptions.OutOfMemoryError,
)


class PackedSpec:
    """A spec, with the state of the driver that its pickles rely on."""

    def __init__(self, spec: ActorSpec) -> None:
        self._spec = packed(spec, "the env and policy")
        self._registry = registry.export()
        self._codecs = Packed(codecs.registered)

    def unpack(self) -> ActorSpec:
        if self._registry:
            registry.install(self._registry)
        codecs.registered.update(self._codecs.unpack())
        return self._spec.unpack()


class RayActor(Actor):
    def __init__(self) -> None:
        thread = CallThread()
        threading.Thread(target=thread.serve, name="rollout", daemon=True).start()
        super().__init__(thread)

    def start(self, spec: PackedSpec, launch: Launch, kept: list[Access]) -> Reply:
        gpus = bool(ray.get_gpu_ids())  # Ray does not hide those that are not reserved
        return super().start(spec, launch._replace(gpus=gpus), kept)

    def _fetch(self, reference: Any) -> Any:
        return ray.get(reference)

    def _build(self, packed_spec: PackedSpec, launch: Launch) -> tuple[ActorSpec, Pool]:
        spec = packed_spec.unpack()
        return spec, spec.make_pool(seed=launch.seed, first_env_id=launch.first_env_id)


_GROUPS = dict.fromkeys(Actor.GROUPS.values(), 1)
_RemoteActor = ray.remote(concurrency_groups=_GROUPS)(RayActor)  # type: ignore[call-overload]


class RayHandle(ActorHandle):
    def __init__(self, index: int, options: dict[str, Any]) -> None:
        super().__init__(index)
        self.handle: Any = _RemoteActor.options(**options).remote()

    def send(self, method: str, *arguments: Any) -> Any:
        remote = getattr(self.handle, method)
        if group := Actor.GROUPS.get(method):
            retries = -1 if method == "ping" else 0  # it answers once Ray has restarted the actor
            remote = remote.options(concurrency_group=group, max_task_retries=retries)
        return remote.remote(*arguments)

    def get(self, reference: Any) -> Any:
        try:
            return ray.get(reference)
        except exceptions.RayTaskError as error:
            if isinstance(error.cause, Restarted):
                raise Lost("its process ended between calls") from None
            raise error.cause from ActorTraceback(f"in {self}\n{error}")
        except _LOSSES as error:
            raise Lost(str(error)) from None
