"""PPO: a turn is a whole cycle of collecting, GAE and the update."""

from dataclasses import replace

from gymnasium.spaces import Box, Discrete

from bench import envs
from bench.compare.spec import CPUS, Contender, Target, Training, Workload
from bench.compare.workloads import BINARY

ON_POLICY = Contender("rollout", "training:on_policy", role="rollout")
LAGGING = Contender("rollout-lag", "training:in_actors", {"lag": 1}, role="rollout")
EAGER = Contender("rollout-eager", "training:on_policy", {"compile": False}, role="reference")
OURS = [ON_POLICY, LAGGING, EAGER]

LOOP = Contender("sync-loop", "single_file:ppo")
ASYNC_LOOP = replace(LOOP.using(subprocesses=True), name="async-loop")
# Its resets are cheaper. Each end costs it a row, which is not counted.
NEXT_STEP_LOOP = replace(LOOP.using(autoreset="NextStep"), name="sync-loop-next-step")
SB3 = Contender("sb3", "sb3:ppo")
TORCHRL = Contender("torchrl", "torchrl:ppo")
TORCHRL_AHEAD = replace(TORCHRL.using(processes=CPUS, ahead=True), name="torchrl-async")
SAMPLE_FACTORY = Contender(
    "sample-factory", "sample_factory:ppo", {"num_workers": CPUS}, environment="sample-factory"
)
PEERS = [LOOP, SB3, TORCHRL, TORCHRL_AHEAD]

WAITING_ENVS = 32


def both_ways(ratio: float) -> list[Target]:
    return [Target(ratio), Target(ratio, contender=LAGGING.name)]


WORKLOADS = [
    Workload(
        "train-collect",
        envs.cartpole,
        64,
        BINARY,
        [Target(2.4)],
        [
            *OURS,
            NEXT_STEP_LOOP,
            *PEERS,
            replace(SAMPLE_FACTORY, function=None, note="cannot leave out the update"),
        ],
        training=Training(epochs=0),
        title="CartPole, collecting only",
    ),
    Workload(
        "train-cartpole",
        envs.cartpole,
        64,
        BINARY,
        both_ways(2),
        [*OURS, NEXT_STEP_LOOP, *PEERS, SAMPLE_FACTORY],
        training=Training(),
        title="CartPole",
    ),
    Workload(
        "train-cheetah",
        envs.cheetah,
        64,
        Box(-1, 1, (6,)),
        both_ways(2),
        [*OURS, *PEERS, replace(SAMPLE_FACTORY, note="HalfCheetah-v4")],
        training=Training(),
        title="HalfCheetah",
    ),
    # Nothing was tuned to the rest. They only ask that rollout be no slower.
    Workload(
        "train-lstm",
        envs.cartpole,
        64,
        BINARY,
        both_ways(1),
        [*OURS, *PEERS, replace(SAMPLE_FACTORY, role="reference", note="half the network")],
        training=Training("lstm"),
        title="CartPole, LSTM",
    ),
    Workload(
        "train-pong",
        envs.pong,
        8,
        Discrete(6),
        both_ways(1),
        [*OURS, LOOP, ASYNC_LOOP, SB3.using(subprocesses=True), TORCHRL_AHEAD, SAMPLE_FACTORY],
        training=Training("cnn", steps=32, minibatch=128),
        title="Pong, CNN",
    ),
    Workload(
        "train-waiting",
        envs.Waiting,
        WAITING_ENVS,
        BINARY,
        both_ways(1),
        [
            *(each.using(num_workers=WAITING_ENVS) for each in OURS),
            ASYNC_LOOP,
            SB3.using(subprocesses=True),
            TORCHRL.using(subprocesses=True),
            SAMPLE_FACTORY.using(num_workers=WAITING_ENVS, worker_num_splits=1),
        ],
        training=Training(steps=32),
        title="Envs that wait",
    ),
]
