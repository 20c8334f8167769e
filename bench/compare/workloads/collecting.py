"""Stepping and collecting, through each interface."""

from dataclasses import replace

from gymnasium.spaces import Box, Discrete, MultiDiscrete

from bench import envs, policies
from bench.compare.spec import CPUS, Contender, Target, Workload
from bench.compare.workloads import (
    BINARY,
    GYM_ASYNC,
    GYM_SYNC,
    LIMIT,
    ROLLOUT,
    SB3_DUMMY,
    SB3_SUBPROC,
)

# Its caller and workers all spin, so it is fastest with a core for each.
PUFFER = Contender("pufferlib", "pufferlib:multiprocessing", {"workers": max(1, CPUS - 1)})
PUFFER_CROWDED = replace(PUFFER.using(workers=CPUS, sync_traj=False), name="pufferlib-crowded")
PUFFER_YIELDING = replace(
    PUFFER_CROWDED.using(yielding=True), name="pufferlib-yielding", role="reference"
)
PUFFER_SERIAL = Contender("pufferlib-serial", "pufferlib:serial")
# SB3's classes match Gymnasium's or trail them, so they run only where they come close to winning.
PEERS = [PUFFER, PUFFER_SERIAL, GYM_SYNC, GYM_ASYNC]

ENVPOOL = Contender("envpool", "envpool:threads", role="reference")
ENVPOOL_CARTPOLE = ENVPOOL.using(task="CartPole-v1", batches=2, num_threads=max(1, CPUS - 1))

RLGYM_LIMIT = replace(LIMIT, function="limit:rlgym")
# A worker that is frozen for 5 s sends a false reply, which can crash the caller.
RLGYM_LEARN = Contender(
    "rlgym-learn", "rlgym_learn:stock", forgive_stalls=True, survives_freezing=False
)
RLGYM_ADAPTER = Contender("rollout-adapter", "rlgym_learn:adapter", role="rollout")

CAR_CONTROLS = MultiDiscrete([envs.SQUAD_ACTIONS])


def rlgym_contenders(**settings: float) -> list[Contender]:
    """rlgym-learn runs one env per process. The adapter takes the same arguments."""
    return [RLGYM_LIMIT, ROLLOUT, RLGYM_ADAPTER.using(**settings), RLGYM_LEARN.using(**settings)]


def batched(num_envs: int) -> Workload:
    contenders = [
        replace(LIMIT, function="limit:batched"),
        replace(ROLLOUT, function="pool:batched"),
        replace(ENVPOOL_CARTPOLE, role="peer"),
        Contender("in-process", "gymnasium:batched", role="reference"),
    ]
    name = f"batched-{num_envs}"
    return Workload(name, envs.batched_cartpole, num_envs, BINARY, [Target(2)], contenders)


def adapter(library: str, replaced: Contender, serial: Contender) -> Workload:
    ours = replace(ROLLOUT, function=f"{library}:adapter")
    # What an env gets by default if it is not known to keep to itself.
    per_env = replace(ours.using(num_workers=64), name="rollout-per-env", role="reference")
    contenders = [LIMIT, ours, per_env, replaced, serial]
    targets = [
        Target(10, replaced.name),
        Target(1.4, serial.name),
        Target(5, replaced.name, per_env.name),
    ]
    return Workload(f"{library}-adapter", envs.cartpole, 64, BINARY, targets, contenders)


WORKLOADS = [
    Workload(
        "null",
        envs.Null,
        64,
        BINARY,
        [Target(6)],
        [LIMIT, ROLLOUT, *PEERS, PUFFER_CROWDED, PUFFER_YIELDING],
    ),
    Workload("image", envs.image, 64, BINARY, [Target(2)], [LIMIT, ROLLOUT, *PEERS]),
    Workload(
        "cartpole",
        envs.cartpole,
        64,
        BINARY,
        [Target(2)],
        [LIMIT, ROLLOUT, *PEERS, PUFFER_CROWDED, PUFFER_YIELDING, SB3_DUMMY, ENVPOOL_CARTPOLE],
    ),
    Workload(
        "cartpole-mlp",
        envs.cartpole,
        64,
        BINARY,
        [Target(1.6)],
        [LIMIT, ROLLOUT, *PEERS, ENVPOOL_CARTPOLE.using(batches=1)],
        policy=policies.cartpole_mlp,
    ),
    Workload(
        "cheetah",
        envs.cheetah,
        64,
        Box(-1, 1, (6,)),
        [Target(2)],
        [LIMIT, ROLLOUT, *PEERS, SB3_DUMMY, ENVPOOL.using(task="HalfCheetah-v5", batches=2)],
    ),
    Workload(
        "pong",
        envs.pong,
        8,
        Discrete(6),
        [Target(0.92, "limit")],
        [
            LIMIT,
            ROLLOUT,
            *PEERS,
            PUFFER_YIELDING,
            SB3_SUBPROC,
            ENVPOOL.using(task="Pong-v5", batches=2),
        ],
    ),
    Workload(
        "waiting",
        envs.Waiting,
        32,
        BINARY,
        [Target(4.5)],
        [
            LIMIT.using(processes=32),
            ROLLOUT.using(num_workers=32),
            PUFFER.using(workers=16, sync_traj=False),
            PUFFER_YIELDING.using(workers=32),
            GYM_ASYNC,
            SB3_SUBPROC,
        ],
    ),
    Workload(
        "collect",
        envs.cartpole,
        64,
        BINARY,
        [Target(2.5)],
        [
            LIMIT,
            replace(ROLLOUT, function="sb3:collector"),
            Contender("sb3-ppo", "sb3:collect_rollouts"),
        ],
    ),
    Workload(
        "squad",
        envs.Squad,
        64,
        CAR_CONTROLS,
        [Target(10), Target(2, contender=RLGYM_ADAPTER.name)],
        rlgym_contenders(processes=8, min_fraction=0.0),
        agents=4,
    ),
    Workload(
        "rocket",
        envs.rocket,
        8,
        CAR_CONTROLS,
        [Target(0.92, "limit")],
        rlgym_contenders(processes=8, min_fraction=0.45),
        agents=4,
    ),
    Workload(
        "entities",
        envs.multi_snake,
        64,
        MultiDiscrete([4, 4]),
        [Target(3)],
        [
            replace(LIMIT, function="limit:entity_gym"),
            replace(ROLLOUT, function="entity_gym:adapter"),
            Contender("env-list", "entity_gym:serial"),
            Contender("parallel-env-list", "entity_gym:subprocess"),
        ],
    ),
    batched(64),
    batched(1024),
    adapter("gymnasium", replaced=GYM_ASYNC, serial=GYM_SYNC),
    adapter("sb3", replaced=SB3_SUBPROC, serial=SB3_DUMMY),
]
