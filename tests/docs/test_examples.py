"""Each example trains for a few updates and resumes. `bench.learning` shows that they learn."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollout
from bench.learning.__main__ import draw
from examples import ppo_recurrent
from rollout.torch import Policy

pytestmark = pytest.mark.late

# For each update to be one step of the optimizer, and for episodes to end in it.
_PPO = {"epochs": 1, "minibatches": 1}
SMALL = {
    "dqn": {"eval_episodes": 2, "num_envs": 2, "steps": 50, "minibatches": 1},
    "impala": {"eval_episodes": 2, "num_envs": 1, "steps": 50},
    "ppo_recurrent": {"eval_episodes": 2, "num_envs": 2, "steps": 50, **_PPO},
    "connect_four": {"eval_games": 2, "num_envs": 4, "steps": 32, **_PPO},
    "mappo": {"eval_episodes": 2, "num_envs": 1, "steps": 33, **_PPO},
}


@pytest.fixture(autouse=True)
def restore_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))


@pytest.mark.parametrize("name", SMALL)
def test_an_example_trains_and_resumes(name, tmp_path):
    example = import_module(f"examples.{name}")
    settings = example.Settings(runs=tmp_path, total_steps=150, **SMALL[name])  # two updates
    example.main(settings)
    first = torch.load(settings.folder / "checkpoint.pt")
    with pytest.raises(SystemExit, match="--resume"):
        example.main(settings)
    # So little of the run is left that the weights hardly move from those that were loaded.
    example.main(replace(settings, total_steps=first["steps"] + 1, resume=True))

    second = torch.load(settings.folder / "checkpoint.pt")
    assert second["optimizer"]["state"][0]["step"] == 3
    weights = [key for key in first["agent"] if "weight" in key]
    assert 0 < max((second["agent"][k] - first["agent"][k]).abs().max() for k in weights) < 1e-4
    log = EventAccumulator(str(settings.folder)).Reload()
    losses = log.Scalars("train/loss" if name == "dqn" else "train/value_loss")
    assert [event.step for event in losses[1:]] == [first["steps"], second["steps"]]
    assert np.isfinite([event.value for event in losses]).all()
    if name == "dqn":
        replay = rollout.Replay(settings.capacity)
        replay.load_state_dict(second["replay"])
        assert len(replay) == second["steps"]
    if name == "impala":
        assert [event.value for event in log.Scalars("train/lag")] == [0, 1, 0]
        assert log.Scalars("train/log_ratio_size")[-1].value < 1e-5  # the actors have resumed too
    if name == "connect_four":
        assert len(second["past"]) == 3
        draw(tmp_path / "curves.svg", settings.folder)
        assert "win rate" in (tmp_path / "curves.svg").read_text()


def test_only_the_first_observation_of_the_maze_tells_the_way():
    def walk(seed):
        env = ppo_recurrent.make_env()
        (sign, _), _ = env.reset(seed=seed)
        seen = [env.step(1)[0].tolist() for _ in range(12)]
        assert env.step(2)[1:3] == (sign, True)
        return sign, seen

    walks = [walk(seed) for seed in range(100)]
    left, right = ({str(seen) for sign, seen in walks if sign == side} for side in (-1, 1))
    assert left == right


@pytest.mark.parametrize("memory", [True, False])
def test_the_recurrent_learner_sees_what_the_actor_saw(memory):
    torch.manual_seed(0)
    agent = ppo_recurrent.Agent(2, 3, memory)
    settings = ppo_recurrent.Settings(sequence_length=4, **_PPO)
    with rollout.Pool(ppo_recurrent.make_env, 4, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, Policy(agent), state_every=4)
        collector.collect(steps=5)  # so that the rollout starts in mid-life
        data = collector.collect(steps=60)
    figures = ppo_recurrent.update(agent, torch.optim.Adam(agent.parameters()), data, settings)
    assert figures["approx_kl"] < 1e-7
