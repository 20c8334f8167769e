"""The networks. SB3 and Sample Factory build the same ones from their own parts."""

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal

from bench.compare.spec import HIDDEN, Network

FRAME_FEATURES = 512


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN),
        nn.Tanh(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.Tanh(),
        nn.Linear(HIDDEN, outputs),
    )


class Agent(nn.Module):
    """An actor and a critic. A subclass may give them features in place of the observation."""

    state_size = 0

    def __init__(self, inputs: int, actions: gym.Space, head=mlp) -> None:
        super().__init__()
        self.is_discrete = isinstance(actions, gym.spaces.Discrete)
        outputs = int(actions.n) if self.is_discrete else actions.shape[0]
        self.actor, self.critic = head(inputs, outputs), head(inputs, 1)
        if not self.is_discrete:
            self.log_std = nn.Parameter(torch.zeros(outputs))

    def forward(self, obs: Tensor, state: Tensor | None = None) -> tuple:
        """An action, its log-probability, a value, and the next state."""
        for_actor, for_critic, state = self.features(obs, state)
        distribution = self._distribution(for_actor)
        action = distribution.sample()
        log_prob = self._per_row(distribution.log_prob(action))
        return action, log_prob, self.critic(for_critic)[:, 0], state

    def value(self, obs: Tensor, state: Tensor | None) -> Tensor:
        return self.critic(self.features(obs, state)[1])[:, 0]

    def judge(self, for_actor: Tensor, for_critic: Tensor, action: Tensor) -> tuple:
        """The log-probability of a stored action, the entropy, and the value."""
        distribution = self._distribution(for_actor)
        log_prob, entropy = distribution.log_prob(action), distribution.entropy()
        return self._per_row(log_prob), self._per_row(entropy), self.critic(for_critic)[:, 0]

    def features(self, obs: Tensor, state: Tensor | None) -> tuple:
        """Those of the actor, those of the critic, and the next state."""
        obs = obs.float()
        return obs, obs, None

    def _distribution(self, features: Tensor) -> Distribution:
        if self.is_discrete:
            return Categorical(logits=self.actor(features), validate_args=False)
        return Normal(self.actor(features), self.log_std.exp(), validate_args=False)

    def _per_row(self, per_dimension: Tensor) -> Tensor:
        return per_dimension if self.is_discrete else per_dimension.sum(1)


class Recurrent(Agent):
    """Actor and critic each begin with an LSTM."""

    state_size = 4 * HIDDEN

    def __init__(self, inputs: int, actions: gym.Space) -> None:
        super().__init__(HIDDEN, actions)
        self.actor_cell, self.critic_cell = nn.LSTMCell(inputs, HIDDEN), nn.LSTMCell(inputs, HIDDEN)

    def features(self, obs: Tensor, state: Tensor | None) -> tuple:
        if state is None:
            state = obs.new_zeros(obs.shape[0], self.state_size)
        parts = state.split(HIDDEN, 1)
        actor, critic = self.actor_cell(obs, parts[:2]), self.critic_cell(obs, parts[2:])
        return actor[0], critic[0], torch.cat([*actor, *critic], 1)


class Convolutional(Agent):
    """The usual network for Atari, with one trunk for actor and critic."""

    def __init__(self, channels: int, actions: gym.Space) -> None:
        super().__init__(FRAME_FEATURES, actions, head=nn.Linear)
        self.trunk = nn.Sequential(
            nn.Conv2d(channels, 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, FRAME_FEATURES),
            nn.ReLU(),
        )

    def features(self, obs: Tensor, state: Tensor | None) -> tuple:
        features = self.trunk(obs.float() / 255)
        return features, features, None


NETWORKS = {"mlp": Agent, "lstm": Recurrent, "cnn": Convolutional}


def build(network: Network, env: gym.Env) -> Agent:
    torch.manual_seed(0)
    return NETWORKS[network](env.observation_space.shape[0], env.action_space)
