"""Configs whose `[cluster]` table names no Ray."""

import json

import numpy as np
import pytest

import rollout
from rollout.cli.tune import tune
from rollout.runs.tables import tomllib
from tests.runs.test_runner import COLUMNS, EXAMPLES, configured, stored


def test_actors_store_the_dataset_that_one_pool_does(tmp_path):
    game = "env.factory=tests.support.games:Scramble pool.global_state=true"
    common = f"{game} pool.start_method=fork pool.num_workers=1"
    for name, settings in (
        ("actors", "cluster.actors=2 pool.num_envs=3"),
        ("one", "pool.num_envs=6"),
    ):
        summary = rollout.run(configured(f"{common} {settings}", tmp_path / name))
        assert summary.num_envs == 6 and summary.steps > 1000
    both = [stored(tmp_path / name) for name in ("actors", "one")]
    # Where a run ends depends on its chunks, so compare the first moves.
    both = [data[data.t < 50] for data in both]
    both = [data[np.lexsort((data.step, data.life))] for data in both]
    for name in (*COLUMNS, "next_obs", "global_state", "next_global_state"):
        np.testing.assert_array_equal(*(getattr(data, name) for data in both))


@pytest.mark.filterwarnings("ignore:.*broke")  # if the other actor gets that far too
def test_a_policys_error_in_an_actor_is_raised_once_the_rows_are_stored(tmp_path):
    env = f"env.factory=tests.support.named:Logged env.kwargs.log={tmp_path}/log"
    policy = "policy.factory=tests.support.named:breaking policy.kwargs.after=40"
    actors = "cluster.actors=2 pool.num_workers=0"
    with pytest.raises(ZeroDivisionError):
        rollout.run(configured(f"{env} {policy} {actors}", tmp_path / "data"))
    assert len(rollout.load(tmp_path / "data")) == (tmp_path / "log").stat().st_size > 0


def test_tune_tries_counts_of_actors_with_the_same_envs_in_all(capsys, monkeypatch):
    monkeypatch.setattr("rollout.runs.tuning._SLICES", 10_000)  # short trials, and time for all
    monkeypatch.setattr("rollout.runs.tuning._Tuner.worker_counts", lambda _: ())
    monkeypatch.setattr("rollout.runs.tuning.usable_cpus", lambda: 2)
    settings = ["cluster.actors=1", "pool.num_envs=4", "pool.start_method=fork"]
    tune(EXAMPLES / "cartpole.toml", seconds=100, settings=settings, json=True)
    trials = json.loads(capsys.readouterr().out)["trials"]
    assert [(trial["actors"], trial["num_envs"]) for trial in trials] == [(1, 4), (2, 2)]
    tune(EXAMPLES / "cartpole.toml", seconds=0.01, settings=settings)
    printed = tomllib.loads(capsys.readouterr().out)
    assert (printed["cluster"], printed["pool"]["num_envs"]) == ({"actors": 1}, 4)
