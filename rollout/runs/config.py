"""`Config`: what a run's TOML file says, and how to build its pool and policy."""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from rollout._collect.collector import Collector
from rollout._pool.pool import Pool
from rollout._pool.settings import MAX_ENVS, MAX_WORKERS, StartMethod
from rollout._protocol.seeds import seed_generators
from rollout.errors import ConfigError
from rollout.runs import tables
from rollout.runs.factories import Named, make_env
from rollout.runs.onnx_policy import onnx_policy
from rollout.runs.tables import Table

RunSeed = int | np.random.SeedSequence | None


def _whole(least: int, most: int = 2**62) -> Meta:
    bounds = f"{least} or more" if most == 2**62 else f"from {least} to {most:,}"
    return Meta(ge=least, le=most, description=f"a whole number, {bounds}")


Count = Annotated[int, _whole(1)]
Flag = Annotated[bool, Meta(description="true or false")]
Text = Annotated[str, Meta(min_length=1, description="text in quotes")]
Names = Annotated[list[str], Meta(description='a list of names, such as ["a", "b"]')]
Args = Annotated[list[Any], Meta(description='a list, such as ["chess"]')]
Kwargs = Annotated[dict[str, Any], Meta(description="a table, such as {size = 3}")]
Function = Annotated[
    str,
    Meta(pattern=r"^\w[\w.-]*(?<!\.py):\w[\w.]*$", description='"module:name", with no .py'),
]

_ALTERNATIVES = {
    "env": ("id", "factory"),
    "collect": ("total_steps", "episodes"),
    "policy": ("factory", "onnx"),
}


class WrapperTable(Table, frozen=True):
    factory: Function
    kwargs: Kwargs = msgspec.field(default_factory=dict)


class EnvTable(Table, frozen=True):
    id: Text | None = None
    factory: Function | None = None
    args: Args = msgspec.field(default_factory=list)
    kwargs: Kwargs = msgspec.field(default_factory=dict)
    wrappers: list[WrapperTable] = msgspec.field(default_factory=list)


class PoolTable(Table, frozen=True):
    """`Pool`'s keywords. None stands for its default."""

    num_envs: Annotated[int, _whole(1, MAX_ENVS)] | None = None
    num_workers: Annotated[int, _whole(0, MAX_WORKERS)] | None = None
    start_method: Annotated[StartMethod, Meta(description='"auto", "fork" or "spawn"')] | None = (
        None
    )
    setup: Function | None = None
    min_process_steps: Count | None = None
    ordered: Flag | None = None
    autoreset: Flag | None = None
    roles: Function | None = None
    probe: Function | None = None
    global_state: Flag | None = None
    on_failure: (
        Annotated[Literal["raise", "restart"], Meta(description='"raise" or "restart"')] | None
    ) = None
    max_restarts: Annotated[int, _whole(0)] | None = None
    step_timeout: Annotated[float, Meta(gt=0, description="seconds, more than 0")] | None = None
    close_timeout: Annotated[float, Meta(ge=0, description="seconds, 0 or more")] | None = None
    launch_delay: Annotated[float, Meta(ge=0, description="seconds, 0 or more")] | None = None
    max_worker_memory: Annotated[int, Meta(ge=1, description="a number of bytes")] | None = None


class PolicyTable(Table, frozen=True):
    factory: Function | None = None
    kwargs: Kwargs = msgspec.field(default_factory=dict)
    onnx: (
        Annotated[str | dict[str, str], Meta(description="a path, or a table of paths by role")]
        | None
    ) = None

    @property
    def is_random(self) -> bool:
        return self.factory is None and self.onnx is None


class CollectTable(Table, frozen=True):
    total_steps: Count | None = None
    episodes: Count | None = None
    info_keys: (
        Annotated[list[str] | dict[str, Any], Meta(description="a list, or a table of defaults")]
        | None
    ) = None
    record: Names | None = None


class OutputTable(Table, frozen=True):
    path: Text

    @property
    def folder(self) -> Path:
        """A relative path starts at the working directory, as those in kwargs do."""
        return Path(os.path.expanduser(self.path)).absolute()


class ClusterTable(Table, frozen=True):
    actors: Count
    cpus_per_actor: Count | None = None
    address: Text | None = None

    @property
    def on_ray(self) -> bool:
        """Whether a Ray is named, or in use. Otherwise the actors are local processes."""
        in_use = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        return bool(self.address or os.environ.get("RAY_ADDRESS") or in_use)

    @property
    def cpus(self) -> int:
        """Those of one actor."""
        from rollout.actors.local.cpus import share_of

        return self.cpus_per_actor or (1 if self.on_ray else share_of(self.actors, lag=0).workers)


class Config(Table, frozen=True):
    """A run. Each attribute is a key or table of the file; see docs/command-line.md."""

    env: EnvTable
    collect: CollectTable
    seed: Annotated[int, Meta(ge=0, description="a whole number, 0 or more")] | None = None
    pool: PoolTable = PoolTable()
    policy: PolicyTable = msgspec.field(default_factory=PolicyTable)
    output: OutputTable | None = None
    cluster: ClusterTable | None = None
    folder: str = ""  # of the file, where factories are looked up first

    @classmethod
    def load(cls, path: str | os.PathLike[str], settings: Iterable[str] = ()) -> "Config":
        """Read a TOML file, changed by `settings` such as "pool.num_envs=128".

        Raises:
            ConfigError: The file cannot be read, or a key is unknown, missing or invalid.
        """
        try:
            document = tables.read(Path(path))
            for setting in settings:
                _assign(document, setting)
            return cls.from_dict(document, Path(path).absolute().parent)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    @classmethod
    def from_dict(cls, document: dict[str, Any], folder: str | os.PathLike[str] = "") -> "Config":
        """As `load`, from the file's tables. Factories are looked up in `folder` first."""
        return msgspec.structs.replace(tables.convert(document, cls), folder=os.fspath(folder))

    def as_dict(self) -> dict[str, Any]:
        """The keys that are set, as plain data. The folder is none of them."""
        document = msgspec.to_builtins(self)
        return {key: value for key, value in document.items() if key != "folder" and value != {}}

    def __post_init__(self) -> None:
        for name, keys in _ALTERNATIVES.items():
            given = sum(getattr(getattr(self, name), key) is not None for key in keys)
            if given > 1 or not (given or name == "policy"):
                either = " or ".join(f"{name}.{key}" for key in keys)
                raise ConfigError(f"expected {either}, found {'both' if given else 'neither'}")
        pool = self.pool
        for broken, message in (
            (pool.autoreset is False, "a run needs pool.autoreset; remove that line"),
            (
                pool.num_workers == 0 and (pool.step_timeout or pool.max_worker_memory),
                "pool.step_timeout and pool.max_worker_memory need pool.num_workers of 1 or more",
            ),
            (self.env.args and not self.env.factory, "env.args needs env.factory"),
            (self.policy.kwargs and not self.policy.factory, "policy.kwargs needs policy.factory"),
            (
                self.policy.onnx is not None
                and isinstance(self.policy.onnx, dict) != bool(pool.roles),
                "expected policy.onnx to be a path or, with pool.roles, a table of paths by role",
            ),
            (self.collect.record is not None and not pool.roles, "collect.record needs pool.roles"),
            (
                self.output and self.collect.episodes,
                "collect.episodes evaluates, which stores nothing; "
                "use collect.total_steps, or remove [output]",
            ),
        ):
            if broken:
                raise ConfigError(message)

    @property
    def ordered(self) -> bool:
        """By default on for a seeded run of the user's policy, whose draws follow the batches."""
        if self.pool.ordered is None:
            return self.seed is not None and not self.policy.is_random
        return self.pool.ordered

    def build_pool(self, seed: RunSeed = None, first_env_id: int = 0, **defaults: Any) -> Pool:
        """The pool that `[env]` and `[pool]` describe. `seed` is by default the config's.

        `defaults` are keywords of `Pool`, for those that `[pool]` leaves out.
        """
        self._search_folder()
        keywords = defaults | msgspec.to_builtins(self.pool) | {"ordered": self.ordered}
        if self.seed is not None:  # a fork would hash text as this process does, anew in each run
            keywords.setdefault("start_method", "spawn")
        for hook in keywords.keys() & {"setup", "roles", "probe"}:
            keywords[hook] = Named(f"pool.{hook}", keywords[hook], {}).find()
        key = "id" if self.env.id else "factory"
        env = Named(f"env.{key}", getattr(self.env, key), self.env.kwargs, self.env.args)
        wrappers = [
            Named(f"env.wrappers.{at}.factory", wrapper.factory, wrapper.kwargs)
            for at, wrapper in enumerate(self.env.wrappers)
        ]
        return Pool(
            partial(make_env, env, wrappers),
            seed=self.seed if seed is None else seed,
            first_env_id=first_env_id,
            **keywords,
        )

    def build_policy(self, pool: Pool, seed: RunSeed = None) -> Any:
        """The policy for `pool`, or with roles a dict of them.

        Before the user's factory is called, this process's global generators are seeded.
        """
        from rollout.runs.random_policy import PoliciesByRole, policy_for

        seed = self.seed if seed is None else seed
        if not isinstance(seed, np.random.SeedSequence):
            seed = np.random.SeedSequence(seed)
        # Pool takes the first words of the state.
        number = int(seed.generate_state(5)[-1])
        spaces, by_role = (pool.observation_space, pool.action_space), self.pool.roles is not None
        if self.policy.onnx is not None:
            return onnx_policy(self.policy.onnx, *spaces, number)
        if self.policy.factory is None:
            return PoliciesByRole(pool, number) if by_role else policy_for(*spaces, number)
        self._search_folder()
        factory = Named("policy.factory", self.policy.factory, self.policy.kwargs)
        factory.find()  # first, since it may import torch
        seed_generators(number)
        policy = factory.call(*spaces)
        if not (isinstance(policy, Mapping) if by_role else callable(policy)):
            expected = "a dict of policies by role" if by_role else "a function of a batch"
            raise ConfigError(f"expected policy.factory to return {expected}, found {policy!r}")
        return policy

    def build_collector(self, pool: Pool, policy: Any) -> Collector:
        """A collector with the `info_keys` and `record` of `[collect]`."""
        collect = self.collect
        try:
            return Collector(pool, policy, info_keys=collect.info_keys or (), record=collect.record)
        except ValueError as error:
            raise ConfigError(f"collect.record: {error}") from None

    def _search_folder(self) -> None:
        """Let imports find the modules in the folder. Workers start with this process's path."""
        if self.folder:
            sys.path[:] = [self.folder, *(entry for entry in sys.path if entry != self.folder)]


def _assign(document: dict[str, Any], setting: str) -> None:
    """Setting one of two alternatives drops the other."""
    table, _, key = tables.assign(document, setting).partition(".")
    if key in _ALTERNATIVES.get(table, ()) and document[table][key] is not None:
        document[table] |= {other: None for other in _ALTERNATIVES[table] if other != key}
