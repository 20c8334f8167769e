from dataclasses import replace
from functools import partial

import gymnasium as gym
import imageio
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import ppo_continuous

pytestmark = pytest.mark.late


def test_the_example_trains_resumes_and_films(tmp_path, request, monkeypatch):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    short = replace(gym.spec("Pendulum-v1"), id="Short-v0", max_episode_steps=8)
    monkeypatch.setitem(gym.registry, short.id, short)
    monkeypatch.setenv("MUJOCO_GL", "disable")  # or the example's choice would outlast the test
    settings = ppo_continuous.Settings(
        short.id, runs=tmp_path, total_steps=128, steps=64, epochs=1, minibatches=4
    )
    ppo_continuous.train(settings)
    with pytest.raises(SystemExit, match="--resume"):
        ppo_continuous.train(settings)
    ppo_continuous.main(replace(settings, total_steps=192, resume=True))

    saved = torch.load(settings.folder / "checkpoint.pt")
    assert saved["steps"] == saved["agent"]["normalizer.count"] == saved["scaler"]["count"] == 192
    assert saved["optimizer"]["state"][0]["step"] == 3 * 4
    logged = EventAccumulator(str(settings.folder)).Reload().Scalars("train/return")
    assert [event.step for event in logged] == [64, 128, 192]
    with imageio.get_reader(settings.folder / "evaluation.mp4") as video:
        assert video.get_data(1).any()
