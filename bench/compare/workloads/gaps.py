"""Where worker processes gain least: large frames that are stored, few envs, and short calls."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bench import envs
from bench.compare.spec import Contender, Target, Workload
from bench.compare.workloads import (
    BINARY,
    COLLECTOR,
    GYM_ASYNC,
    GYM_SYNC,
    LIMIT,
    ROLLOUT,
    SB3_SUBPROC,
    STORED,
)

FEW = 8


def stored(name: str, make_env: Callable, num_envs: int, target: float, steps: int) -> Workload:
    contenders = [LIMIT, COLLECTOR.using(steps=steps), STORED.using(steps=steps)]
    return Workload(f"stored-{name}", make_env, num_envs, BINARY, [Target(target)], contenders)


def frames(height: int, width: int) -> Callable:
    return partial(envs.Null, (height, width, 3), "uint8")


def few_cartpoles(name: str, target: float, ours: Contender, peer: Contender) -> Workload:
    return Workload(name, envs.cartpole, FEW, BINARY, [Target(target)], [LIMIT, ours, peer])


def process_per_env(library: str, replaced: Contender) -> Workload:
    ours = replace(ROLLOUT, function=f"{library}:adapter").using(num_workers=FEW)
    return few_cartpoles(f"{library}-per-env", 6, ours, replaced)


WORKLOADS = [
    stored("image", envs.image, 64, target=2, steps=64),
    stored("200kb", frames(256, 256), FEW, target=1.5, steps=64),
    stored("6mb", frames(1080, 1920), 4, target=1.5, steps=16),  # 400 MB a rollout
    stored("cartpole", envs.cartpole, FEW, target=1.8, steps=64),
    few_cartpoles("single-steps", 1, COLLECTOR.using(steps=1), GYM_SYNC),
    few_cartpoles("no-workers", 1.3, ROLLOUT.using(num_workers=0), GYM_SYNC),
    process_per_env("gymnasium", GYM_ASYNC),
    process_per_env("sb3", SB3_SUBPROC),
]
