"""Each library runs in a script of its own, since it changes how this process starts others."""

import pytest

from tests.support.helpers import output_of

# The action is drawn from the logits, so weights that favour one show in the actions.
CHECK = """
import numpy as np, rollout.actors
from functools import partial
from tests.support.envs import Counter

def actions(policy, weights):
    with rollout.actors.Collector(
        partial(Counter, 99), policy, actors=2, num_envs=1, num_workers=1, seed=0
    ) as collector:
        drawn = collector.collect(steps=20).action.reshape(20, 2)
        assert (drawn[:, 0] != drawn[:, 1]).any(), "both actors have the same noise"
        collector.set_weights(weights)
        assert set(collector.collect(steps=9).action) == {2}
"""
TORCH = """
import os, sys
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or its threads spin on a busy machine
import torch, rollout.onnx, rollout.torch

class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(3))

    def forward(self, obs):
        wide = torch.ones(200, 200)
        logits = 0 * obs * (wide @ wide)[0, 0] + self.bias
        return torch.distributions.Categorical(logits=logits).sample()

torch.set_num_threads(2)
(torch.ones(500, 500, requires_grad=True) @ torch.ones(500, 500)).exp().sum().backward()
weights = {"bias": np.float32([0, 0, 99])}
eager = rollout.torch.Policy(Agent(), threads=2)
rollout.torch.export(eager, sys.argv[1], Counter.observation_space)
actions(eager, {"bias": torch.tensor(weights["bias"])})
actions(rollout.torch.Policy(Agent(), compile=True), weights)
actions(rollout.onnx.Policy(sys.argv[1], seed=0), weights)
"""
JAX = """
import jax, rollout.jax

def act(params, key, obs):
    return jax.random.categorical(key, 0 * obs + params)

actions(rollout.jax.Policy(act, jax.numpy.zeros(3), seed=0), jax.numpy.array([0, 0, 99.0]))
"""


@pytest.mark.long
@pytest.mark.parametrize("source", [TORCH, JAX], ids=["torch and onnx", "jax"])
def test_a_learner_that_has_used_its_library_gets_actors_with_their_own_noise(source, tmp_path):
    assert output_of(CHECK + source + "print('done')", tmp_path / "agent.onnx") == "done\n"
