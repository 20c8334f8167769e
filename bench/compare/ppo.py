"""Time examples/ppo.py beside SB3's PPO, with equal settings: `python -m bench.compare.ppo`.

Each trains until the mean return of its last 100 episodes reaches the target. The time runs from
before the envs are built, and leaves out imports. Both use one torch thread. SB3 has
`DummyVecEnv`, its default, and on CartPole its fastest.
"""

from statistics import median
from time import perf_counter
from typing import Annotated

import cyclopts
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from examples.ppo import Result, Settings, train


class StopAtTarget(BaseCallback):
    """Looks at the returns when the example does: after each rollout, before the update."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.mean_return = float("nan")

    def _on_step(self) -> bool:
        recent = self.model.ep_info_buffer
        if self.n_calls % self.settings.steps == 0 and len(recent) == recent.maxlen:
            self.mean_return = float(np.mean([episode["r"] for episode in recent]))
        return not self.mean_return >= self.settings.target_return


def train_sb3(settings: Settings) -> Result:
    # The default network is the example's: two 64x64 tanh MLPs, initialised alike.
    model = PPO(
        "MlpPolicy",
        make_vec_env(settings.env, settings.num_envs, seed=settings.seed),
        learning_rate=settings.learning_rate,
        n_steps=settings.steps,
        batch_size=settings.minibatch_size,
        n_epochs=settings.epochs,
        gamma=settings.gamma,
        gae_lambda=settings.lam,
        clip_range=settings.clip,
        ent_coef=settings.entropy_weight,
        vf_coef=settings.value_weight,
        max_grad_norm=settings.max_grad_norm,
        seed=settings.seed,
        device="cpu",
    )
    stop = StopAtTarget(settings)
    model.learn(settings.max_steps, stop).env.close()
    return Result(model.num_timesteps, stop.mean_return)


TRAINERS = {"rollout": lambda settings: train(settings, lambda _: None), "SB3": train_sb3}


def main(
    seeds: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (0, 1, 2, 3, 4),
) -> None:
    """Print the time and steps that each takes to reach the target, seed by seed."""
    torch.set_num_threads(1)
    for trainer in TRAINERS.values():  # torch imports more at the first optimizer step
        trainer(Settings(max_steps=1))
    times: dict[str, list[float]] = {name: [] for name in TRAINERS}
    results: dict[str, list[Result]] = {name: [] for name in TRAINERS}
    print("| seed | library | seconds | steps | mean return |\n| --- | --- | --- | --- | --- |")
    for turn, seed in enumerate(seeds):
        for name in list(TRAINERS)[:: -1 if turn % 2 else 1]:  # a drift then favours nobody
            start = perf_counter()
            result = TRAINERS[name](Settings(seed=seed))
            times[name].append(perf_counter() - start)
            results[name].append(result)
            figures = f"{times[name][-1]:.1f} | {result.steps:,} | {result.mean_return:.1f}"
            print(f"| {seed} | {name} | {figures} |", flush=True)
    print()
    for name in TRAINERS:
        solved = sum(result.mean_return >= Settings.target_return for result in results[name])
        rate = sum(result.steps for result in results[name]) / sum(times[name])
        print(
            f"{name}: {solved} of {len(seeds)} seeds reached the target; "
            f"median {median(times[name]):.1f} s; {rate:,.0f} steps per second, updates included"
        )


if __name__ == "__main__":
    cyclopts.run(main)
