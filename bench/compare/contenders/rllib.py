"""RLlib's `MultiAgentEnvRunner` on a turn-based game, with one module for all players.

The runners sample side by side, as Ray's actors would. No Ray is started and the episodes stay
where they are, which spares RLlib the cost of sending them.
"""

import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv
from ray.tune.registry import register_env

from bench.compare.contenders import Counts
from bench.compare.spec import CPUS, Workload


class Player(TorchRLModule):
    def setup(self) -> None:
        self.choose = self.model_config["workload"].make_policy()

    def _forward(self, batch: dict, **_: Any) -> dict:
        mask = batch[Columns.OBS]["action_mask"].numpy()
        return {Columns.ACTIONS: self.choose({"action_mask": mask})}


def runners(workload: Workload, steps: int, processes: int = CPUS, **settings: Any) -> Counts:
    """`settings` are those of `PPOConfig.env_runners`."""
    config = _config(workload).env_runners(
        num_envs_per_env_runner=workload.num_envs // processes,
        rollout_fragment_length=steps,
        **settings,
    )
    context = multiprocessing.get_context("fork")
    connections = []
    for _ in range(processes):
        ours, theirs = context.Pipe()
        with theirs:
            context.Process(target=_serve, args=(config, theirs), daemon=True).start()
        connections.append(ours)
    while True:
        for connection in connections:
            connection.send(None)
        yield sum(connection.recv() for connection in connections)


def _config(workload: Workload) -> PPOConfig:
    register_env(workload.name, lambda _: PettingZooEnv(workload.make_env()))
    player = RLModuleSpec(Player, model_config={"workload": workload})
    return (
        PPOConfig()
        .environment(workload.name, disable_env_checking=True, normalize_actions=False)
        .multi_agent(policies={"player"}, policy_mapping_fn=lambda *_, **__: "player")
        .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"player": player}))
    )


def _serve(config: PPOConfig, connection: Connection) -> None:
    runner = MultiAgentEnvRunner(config)
    while True:
        connection.recv()
        connection.send(sum(map(len, runner.sample())))
