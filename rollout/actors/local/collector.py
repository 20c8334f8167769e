"""`rollout.actors.Collector`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args, overload

from rollout._collect.act import Policy
from rollout._data.episodes import Episodes
from rollout._data.transitions import Rollout
from rollout._pool.annotations import EpisodesT, RoleOf, RolloutT
from rollout._pool.arguments import Factory, count, one_of, seconds
from rollout._pool.settings import StartMethod
from rollout.actors.base import ActorCollector, ActorOptions
from rollout.actors.local.cpus import share_of
from rollout.actors.local.supervisor import LocalSupervisor
from rollout.actors.spec import ActorSpec
from rollout.actors.supervisor import Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack

    class _Options(ActorOptions, total=False):
        actors: int
        cpus_per_actor: int | None


class Collector(ActorCollector[RolloutT, EpisodesT]):
    """Each actor is a process with a `Pool`, a `rollout.Collector` and a copy of the policy.

    It has `Pool`'s spaces, `env_ids` and `num_envs`. An actor that is collecting runs `apply` and
    its kin between two batches, so `flush` first to change envs between two rollouts.

    Args:
        env: As for `Pool`. An `ActorSpec` builds all three in the actor instead, as a config does.
        policy: As for `rollout.Collector`. It is pickled.
        actors: How many to start.
        cpus_per_actor: An actor's default number of workers. By default its share of the CPUs.
        seed: The seeds of envs, and of the generators of each actor's policy, derive from it.
        lag: How many calls of `collect` the actors work ahead. With 0, they wait between calls.
        on_failure: With "restart", a lost actor is replaced, as is a worker inside an actor.
        max_restarts: For the actors in all, and for the workers of each.
        info_keys, record, state_every: As for `rollout.Collector`.
        options: `Pool`'s other keywords, which describe one actor. With a `num_envs` of n, actor i
            has the env ids from i * n.

    Raises:
        WorkerDied: Here or in a later call, an actor is lost and not replaced. What an actor's
            pool or collector raises is raised as it is.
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
    def __init__(self, env: ActorSpec, policy: None, **options: Any) -> None: ...
    def __init__(
        self,
        env: Factory | Sequence[Factory] | ActorSpec,
        policy: Any,
        *,
        actors: int = 1,
        cpus_per_actor: int | None = None,
        **options: Any,
    ) -> None:
        settings = Settings.of(actors, options)
        if cpus_per_actor is not None:
            cpus_per_actor = count("cpus_per_actor", cpus_per_actor)
        share = share_of(settings.actors, settings.lag, cpus_per_actor)
        method = one_of("start_method", options.get("start_method", "auto"), get_args(StartMethod))
        step_timeout = seconds("step_timeout", options.get("step_timeout"))
        spec = ActorSpec.of(env, policy, share.workers, options)
        supervisor = LocalSupervisor(settings)
        with self._starting(supervisor, policy):
            supervisor.create(spec, share, method, step_timeout)
