"""PPO's update, and GAE for those that bring none."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench.compare.spec import Workload
from bench.learner import networks


class Experience(NamedTuple):
    """Columns of the shape `[steps, envs, ...]`."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    done: Tensor
    advantage: Tensor
    returns: Tensor


class Learner:
    def __init__(self, workload: Workload) -> None:
        self.training = workload.training
        with workload.make_env() as env:
            self.agent = networks.build(self.training.network, env)
        self._optimizer = torch.optim.Adam(self.agent.parameters(), self.training.learning_rate)

    def gae(self, reward: Tensor, done: Tensor, value: Tensor, last_value: Tensor) -> tuple:
        """Advantages and returns. As in most single files, a truncation is not bootstrapped."""
        discount = (self.training.gamma * ~done).numpy()
        next_value = torch.cat([value[1:], last_value[None]]).numpy()
        advantage = reward.numpy() + discount * next_value - value.numpy()
        discount *= self.training.lam
        for t in reversed(range(len(advantage) - 1)):
            advantage[t] += discount[t] * advantage[t + 1]
        advantage = torch.from_numpy(advantage.astype(np.float32))
        return advantage, advantage + value

    def update(self, data: Experience, first_state: Tensor | None) -> None:
        """`first_state` is the state that each env had at the first step."""
        training = self.training
        for _ in range(training.epochs):
            batches = self._rows(data) if first_state is None else self._envs(data, first_state)
            for batch, for_actor, for_critic in batches:
                log_prob, entropy, value = self.agent.judge(for_actor, for_critic, batch.action)
                advantage = batch.advantage - batch.advantage.mean()
                advantage = advantage / (advantage.std() + 1e-8)
                ratio = (log_prob - batch.log_prob).exp()
                clipped = ratio.clamp(1 - training.clip, 1 + training.clip)
                loss = (
                    training.value_weight * nn.functional.mse_loss(value, batch.returns)
                    - torch.min(ratio * advantage, clipped * advantage).mean()
                    - training.entropy_weight * entropy.mean()
                )
                self._optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.agent.parameters(), training.max_grad_norm)
                self._optimizer.step()

    def _rows(self, data: Experience) -> Iterator[tuple]:
        """Minibatches of shuffled rows, with their features."""
        columns = [column.flatten(0, 1) for column in data]
        for rows in torch.randperm(data.done.numel()).split(self.training.minibatch):
            batch = Experience(*(column[rows] for column in columns))
            yield batch, *self.agent.features(batch.obs, None)[:2]

    def _envs(self, data: Experience, first_state: Tensor) -> Iterator[tuple]:
        """Minibatches of whole envs, with features from running through their steps again."""
        steps, num_envs = data.done.shape
        for envs in torch.randperm(num_envs).split(self.training.minibatch // steps):
            batch = Experience(*(column[:, envs] for column in data))
            state, features = first_state[envs], []
            for obs, goes_on in zip(batch.obs, ~batch.done[..., None], strict=True):
                *pair, state = self.agent.features(obs, state)
                state = state * goes_on
                features.append(pair)
            flat = Experience(*(column.flatten(0, 1) for column in batch))
            yield flat, *map(torch.cat, zip(*features, strict=True))
