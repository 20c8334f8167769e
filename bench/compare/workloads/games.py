"""Turn-based games: random legal moves, with every transition stored."""

from dataclasses import replace

from gymnasium.spaces import Discrete

from bench import envs, policies
from bench.compare.spec import Contender, Target, Workload
from bench.compare.workloads import COLLECTOR, LIMIT

MOVES = {"steps": 64}
TIANSHOU = Contender("tianshou", "tianshou:collector", MOVES, environment="games")

WORKLOADS = [
    Workload(
        "connect-four",
        envs.connect_four,
        64,
        Discrete(7),
        [Target(0.85, "limit"), Target(2)],
        [
            replace(LIMIT, function="limit:turn_based"),
            COLLECTOR.using(**MOVES),
            TIANSHOU,
            replace(TIANSHOU.using(subprocesses=True), name="tianshou-subproc"),
            Contender("rllib", "rllib:runners", MOVES, environment="games"),
        ],
        policy=policies.legal,
    ),
]
