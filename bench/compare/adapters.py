"""The entity-gym, rlgym-learn and MushroomRL adapters: `python -m bench.compare.adapters`."""

from dataclasses import replace

import cyclopts
from gymnasium.spaces import MultiDiscrete

from bench.compare.contenders.mushroom import grid_world
from bench.compare.races import run_race
from bench.compare.report import NOTHING, per_second, table
from bench.compare.spec import CPUS, Contender, Workload
from bench.compare.workloads.collecting import RLGYM_ADAPTER, RLGYM_LEARN, WORKLOADS

SIZES = 1, 8, 64, 1024
LIMIT, ADAPTER, ORIGINAL = "limit", "adapter", "original"


def sized(name: str, num_envs: int, adapter: Contender, original: Contender) -> Workload:
    """A workload of the main comparison, with another number of envs."""
    whole = next(each for each in WORKLOADS if each.name == name)
    limit = next(each for each in whole.contenders if each.role == "limit")
    contenders = [limit, replace(adapter, name=ADAPTER), replace(original, name=ORIGINAL)]
    return replace(whole, name=f"{name}-{num_envs}", num_envs=num_envs, contenders=contenders)


def entities(num_envs: int) -> Workload:
    adapter = Contender(ADAPTER, "entity_gym:adapter", role="rollout")
    original = Contender(ORIGINAL, "entity_gym:subprocess", {"processes": min(CPUS, num_envs)})
    return sized("entities", num_envs, adapter, original)


def squad(num_envs: int) -> Workload:
    settings = {"processes": num_envs, "min_fraction": 0.0}
    return sized("squad", num_envs, RLGYM_ADAPTER.using(**settings), RLGYM_LEARN.using(**settings))


def mushroom(num_envs: int) -> Workload:
    contenders = [
        Contender(LIMIT, "mushroom:limit", role="limit"),
        Contender(ADAPTER, "mushroom:adapter", role="rollout"),
    ]
    name = f"mushroom-{num_envs}"
    return Workload(name, grid_world, num_envs, MultiDiscrete([4]), [], contenders)


def main(*names: str, rounds: int = 3, seconds: float = 0.3) -> None:
    """Print each adapter's rate, for the named workloads or all."""
    # rlgym-learn takes a process for each env, so it stops at 64.
    workloads = [*map(entities, SIZES), *map(squad, SIZES[:-1]), *map(mushroom, SIZES)]
    rows = []
    for each in workloads:
        if each.name in names or not names:
            race = run_race(each, each.contenders, rounds, seconds)
            adapter = race.find(ADAPTER)
            share, lead = race.ratio(ADAPTER, LIMIT), race.ratio(ADAPTER, ORIGINAL)
            cells = [
                adapter and per_second(adapter.rate),
                share and f"{share:.1%}",
                lead and f"{lead:.2f}x",
            ]
            rows.append([each.name, *(cell or NOTHING for cell in cells)])
    print(table(["workload", "adapter", "of limit", "vs original"], rows))


if __name__ == "__main__":
    cyclopts.run(main)
