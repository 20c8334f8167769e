"""A run's place as plain data. The learner knows all of it, so saving asks no actor."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollout._codec.pickling import Packed
from rollout._pool.calls import Effect
from rollout._pool.resuming import MadeAgain
from rollout.actors import merge
from rollout.actors.access import Access
from rollout.actors.supervisor import Supervisor

_FORMAT = "actors 1"


def save(supervisor: Supervisor[Any], version: int, stats: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": _FORMAT,
        "policy_version": version,
        "num_envs": sum(len(actor.env_ids) for actor in supervisor.actors),
        "seed": supervisor.root_seed.tolist(),
        "resumes": supervisor.resumes,
        "counters": {name: stats[name] for name in merge.COUNTERS},
        "calls": [_plain(access) for actor in supervisor.actors for access in actor.kept],
    }


def check(state: Any, num_envs: int, actors: int) -> None:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"expected what state_dict() of actors has returned, found {found}")
    if state["num_envs"] != num_envs:
        raise ValueError(f"expected the state of {num_envs} envs, found {state['num_envs']}")
    if (saved := len(state.get("actors", range(actors)))) != actors:
        raise ValueError(f"expected the {saved} actors whose envs were saved, found {actors}")


def reseed(supervisor: Supervisor[Any], state: Mapping[str, Any]) -> None:
    """Choose a seed that neither the saved run nor this one has used."""
    supervisor.root_seed = np.array(state["seed"], np.uint32)
    supervisor.resumes = max(supervisor.resumes, state["resumes"]) + 1
    supervisor.seed = np.random.SeedSequence(supervisor.root_seed, spawn_key=[supervisor.resumes])


def calls_to_make(supervisor: Supervisor[Any], state: Mapping[str, Any]) -> Iterator[Access]:
    kept: dict[int, list[Any]] = defaultdict(list)
    for access in (each for actor in supervisor.actors for each in actor.kept):
        for env_id, job in access.jobs:
            kept[env_id].append((access.effect, job))
    made = {each: MadeAgain(kept[each]) for actor in supervisor.actors for each in actor.env_ids}
    for name, overwrites, pickles, numbers in state["calls"]:
        functions = list(map(Packed.of, pickles))
        jobs = [(env, functions[at]) for env, at in numbers if not made[env].covers(functions[at])]
        yield Access(jobs, Effect(name, True, overwrites), False)


def _plain(access: Access) -> tuple[Any, ...]:
    assert access.effect is not None
    distinct: dict[Packed, int] = {}
    numbers = [(env_id, distinct.setdefault(job, len(distinct))) for env_id, job in access.jobs]
    return access.effect.name, access.effect.overwrites, list(map(bytes, distinct)), numbers
