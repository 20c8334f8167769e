"""SB3's PPO, with the example's `Settings` and `train` but none of its imports."""

from types import SimpleNamespace as Settings

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env


class StopAtTarget(BaseCallback):
    """Looks at the returns when the example does: after each rollout, before the update."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.mean_return = float("nan")

    @property
    def steps(self) -> int:
        return self.model.num_timesteps

    def _on_step(self) -> bool:
        recent = self.model.ep_info_buffer
        if self.n_calls % self.settings.steps == 0 and len(recent) == recent.maxlen:
            self.mean_return = float(np.mean([episode["r"] for episode in recent]))
        return not self.mean_return >= self.settings.target_return


def train(settings: Settings) -> StopAtTarget:
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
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
        policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
    )
    stop = StopAtTarget(settings)
    model.learn(settings.max_steps, stop).env.close()
    return stop
