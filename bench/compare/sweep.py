"""Every interface on many sizes and real envs, worst first: `python -m bench.compare.sweep`."""

import math
from dataclasses import replace
from functools import partial

import cyclopts
import gymnasium as gym

from bench import envs, policies
from bench.compare.races import run_race
from bench.compare.report import NOTHING, per_second, table
from bench.compare.results import Race
from bench.compare.spec import CPUS, Contender, Workload
from bench.compare.workloads import BINARY, GYM_SYNC, LIMIT, STORED

SIZES = (1, 4, 8, 64, 1024, 4096)
INTERFACES = [
    Contender("Pool", "pool:plain", role="rollout"),
    Contender("Collector", "pool:collector", role="rollout"),
    Contender("Gymnasium", "gymnasium:adapter", {"num_workers": CPUS}, role="rollout"),
    Contender("SB3", "sb3:adapter", {"num_workers": CPUS}, role="rollout"),
]


def workload(name: str, make_env: object, num_envs: int, actions: gym.Space = BINARY) -> Workload:
    contenders = [LIMIT, GYM_SYNC, STORED, *INTERFACES]
    return Workload(name, make_env, num_envs, actions, [], contenders, policy=policies.nested)


def real(env_id: str, actions: gym.Space) -> Workload:
    return workload(env_id.split(":")[-1], partial(gym.make, env_id), 64, actions)


SWEEP = [
    *(workload(f"cartpole-{n}", envs.cartpole, n) for n in SIZES),
    *(workload(f"tiny-{n}", partial(envs.Null, (1,)), n) for n in SIZES),
    *(workload(f"frames-{n}", partial(envs.Drawing, (4, 84, 84), "uint8"), n) for n in SIZES),
    *(workload(f"huge-{n}", partial(envs.Drawing, (1080, 1920, 3), "uint8"), n) for n in (1, 8)),
    workload("cameras-16", envs.Cameras, 16),
    replace(
        workload("read-frames-64", partial(envs.Drawing, (4, 84, 84), "uint8"), 64),
        policy=policies.reading,
    ),
    real("Acrobot-v1", gym.spaces.Discrete(3)),
    real("Pendulum-v1", gym.spaces.Box(-2, 2, (1,))),
    real("Blackjack-v1", BINARY),  # a Tuple
    real("Taxi-v4", gym.spaces.Discrete(6)),  # an array in its info
    real("Ant-v5", gym.spaces.Box(-1, 1, (8,))),  # nine numbers in its info
    real("minigrid:MiniGrid-DoorKey-8x8-v0", gym.spaces.Discrete(7)),  # a Dict with text
    replace(
        workload("spread-16", envs.spread, 8, gym.spaces.Discrete(5)),
        agents=envs.SPREAD_AGENTS,
        contenders=[replace(LIMIT, function="limit:pettingzoo"), *INTERFACES[:2], INTERFACES[3]],
    ),
]


def main(*names: str, rounds: int = 3, seconds: float = 0.25) -> None:
    """Print steps per second for the named workloads or all.

    Beside each interface's are its share of the limit, and its ratio to the serial loop that does
    the same job.
    """
    columns = [contender.name for contender in (LIMIT, GYM_SYNC, STORED, *INTERFACES)]
    rows = []
    for each in SWEEP:
        if each.name in names or not names:
            race = run_race(each, each.contenders, rounds, seconds)
            worst = min(to_serial(race, interface.name) or math.inf for interface in INTERFACES)
            rows.append((worst, [each.name, *(cell(race, name) for name in columns)]))
    print(table(["workload", *columns], [row for _, row in sorted(rows)]))


def to_serial(race: Race, name: str) -> float | None:
    return race.ratio(name, (STORED if name == "Collector" else GYM_SYNC).name)


def cell(race: Race, name: str) -> str:
    entry, share = race.find(name), race.ratio(name, "limit")
    if entry is None or share is None:
        return "failed" if any(each.name == name for each in race.entries) else NOTHING
    if entry.role != "rollout":
        return per_second(entry.rate)
    ratio = to_serial(race, name)
    return f"{per_second(entry.rate)} ({share:.0%}" + (f", {ratio:.2f}x)" if ratio else ")")


if __name__ == "__main__":
    cyclopts.run(main)
