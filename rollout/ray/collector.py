"""`rollout.ray.Collector`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from rollout._collect.act import Policy
from rollout._data.episodes import Episodes
from rollout._data.transitions import Rollout
from rollout._pool.annotations import EpisodesT, RoleOf, RolloutT
from rollout._pool.arguments import Factory, count, seconds
from rollout.actors.base import ActorCollector, ActorOptions
from rollout.actors.spec import ActorSpec
from rollout.actors.supervisor import Settings
from rollout.ray.actor import PackedSpec
from rollout.ray.supervisor import RaySupervisor

if TYPE_CHECKING:
    from typing_extensions import Required, Unpack

    class _Options(ActorOptions, total=False):
        actors: Required[int]
        cpus_per_actor: int
        address: str | None
        placement_timeout: float | None
        actor_options: Mapping[str, Any] | None


class Collector(ActorCollector[RolloutT, EpisodesT]):
    """`rollout.actors.Collector`, with actors that Ray places.

    Args:
        actors: How many to start.
        cpus_per_actor: What each reserves, and by default its number of workers.
        address: Of a cluster, or "local" for a new Ray that reserves no CPUs. By default the Ray
            that is initialised, or else the one that `RAY_ADDRESS` names, or else a new one.
        placement_timeout: Seconds to wait for Ray to find room for an actor, or None. After 30, a
            `StallWarning` names the resource that is short.
        actor_options: More of Ray's options for each actor, such as `num_gpus`.
        env, policy, options: As for `rollout.actors.Collector`.

    Raises:
        WorkerDied: An actor found no room or, here or in a later call, is lost and not replaced.
            What an actor's pool or collector raises is raised as it is.
    """

    @overload
    def __init__(
        self: "Collector[Rollout, Episodes]",
        env: Factory | Sequence[Factory],
        policy: Policy,
        *,
        roles: None = None,
        **options: "Unpack[_Options]",
    ) -> None: ...
    @overload
    def __init__(
        self: "Collector[dict[str, Rollout], dict[str, Episodes]]",
        env: Factory | Sequence[Factory],
        policy: Mapping[str, Policy],
        *,
        roles: RoleOf,
        **options: "Unpack[_Options]",
    ) -> None: ...
    @overload
    def __init__(self, env: ActorSpec, policy: None, *, actors: int, **options: Any) -> None: ...
    def __init__(
        self,
        env: Factory | Sequence[Factory] | ActorSpec,
        policy: Any,
        *,
        actors: int,
        cpus_per_actor: int = 1,
        address: str | None = None,
        placement_timeout: float | None = 600.0,
        actor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        settings, cpus = Settings.of(actors, options), count("cpus_per_actor", cpus_per_actor)
        spec = PackedSpec(ActorSpec.of(env, policy, cpus, options))
        timeout = seconds("placement_timeout", placement_timeout)
        supervisor = RaySupervisor(settings, spec, address, timeout)
        with self._starting(supervisor, policy):
            supervisor.create(cpus, dict(actor_options or {}))
