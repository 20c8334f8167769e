"""Tianshou's `Collector` on a turn-based game, with one policy for all players."""

from contextlib import closing
from typing import Any

from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv, SubprocVectorEnv

from bench.compare.contenders import Counts
from bench.compare.spec import Workload


class Player(Policy):
    def __init__(self, workload: Workload) -> None:
        super().__init__(action_space=workload.action_space)
        self.choose = workload.make_policy()

    def forward(self, batch: Batch, state: None = None, **_: Any) -> Batch:
        return Batch(act=self.choose({"action_mask": batch.obs.mask}))


def collector(workload: Workload, steps: int, subprocesses: bool = False) -> Counts:
    build = SubprocVectorEnv if subprocesses else DummyVectorEnv
    with closing(build([lambda: PettingZooEnv(workload.make_env())] * workload.num_envs)) as envs:
        rows = steps * workload.num_envs
        buffer = VectorReplayBuffer(rows, workload.num_envs)
        collector = Collector(Player(workload), envs, buffer)
        collector.reset()
        while True:
            yield collector.collect(n_step=rows).n_collected_steps
