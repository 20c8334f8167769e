import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import rollout
from examples import ppo
from rollout.torch import Policy
from tests.support.envs import Counter


def test_the_example_solves_cartpole():
    command = [sys.executable, Path(ppo.__file__), "--seed", "0"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert float(lines[-2].split()[-1]) >= 475
    assert lines[-1].startswith("reached 475")


def learned_value(**ending):
    """Of the only state of an env that pays 1 and ends after each step."""

    class Still(Counter):
        def step(self, action):
            return np.float32([0]), *super().step(action)[1:]

    torch.manual_seed(0)
    settings = ppo.Settings(gamma=0.5, epochs=10)
    agent = ppo.Agent(1, 3)
    optimizer = torch.optim.Adam(agent.parameters(), settings.learning_rate)
    with rollout.Pool(partial(Still, 1, **ending), 4, num_workers=0) as pool:
        collector = rollout.Collector(pool, Policy(agent))
        for _ in range(20):
            ppo.update(agent, optimizer, collector.collect(steps=4), settings)
    return agent.value(torch.zeros(1, 1)).item()


def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    assert abs(learned_value(terminated=False, truncated=True) - 2) < 0.1
    assert abs(learned_value(terminated=True, truncated=False) - 1) < 0.1
