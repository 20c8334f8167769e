import json
import os
import signal
import subprocess
import sys

import numpy as np

import rollout
from tests.ray.inside.support import assert_same, assert_sound, eventually

ENVS = """
import gymnasium, numpy

def make():
    return gymnasium.make("CartPole-v1")

def policy(observation_space, action_space):
    import rollout
    rng = numpy.random.default_rng(0)
    draw = lambda rows: {"noise": numpy.random.random(rows), "own": rng.random(rows)}
    return lambda batch: rollout.Act(batch.step % 2, draw(len(batch)))
"""
CONFIG = """
seed = 3
env.factory = "beside:make"
output.path = "{folder}/{name}"
"""


def command(folder, name, *settings):
    (folder / "beside.py").write_text(ENVS)
    config = folder / f"{name}.toml"
    config.write_text(CONFIG.format(folder=folder, name=name) + "\n".join(settings))
    return [sys.executable, "-m", "rollout", "collect", str(config), "--json"]


def test_a_local_ray_stores_the_dataset_that_one_pool_does(tmp_path):
    summaries = []
    for name, *settings in (
        ("ray", 'cluster = {actors = 2, address = "local"}', "pool.num_envs = 4"),
        ("pool", "pool.num_envs = 8"),
    ):
        run = command(tmp_path, name, "collect.total_steps = 4000", *settings)
        summaries.append(json.loads(subprocess.check_output(run)))
    for key in ("steps", "episodes", "mean_return"):
        assert summaries[0][key] == summaries[1][key]
    found, expected = (rollout.concat(rollout.load(tmp_path / name)) for name in ("ray", "pool"))
    assert len(found) == 4000
    assert_same(found, expected)


def test_ray_address_names_the_cluster(nodes):
    code = """
import ray, rollout.ray
with rollout.ray.Collector("CartPole-v1", lambda batch: batch.step % 2, actors=1, num_workers=0):
    print(ray.get_runtime_context().gcs_address)
"""
    variables = os.environ | {"RAY_ADDRESS": nodes.address}
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert nodes.address in printed.split()


def test_sigterm_stores_what_a_cluster_has_collected(nodes, tmp_path):
    settings = (
        f'cluster = {{actors = 2, address = "{nodes.address}"}}',
        "collect.total_steps = 1_000_000_000",
        'policy.factory = "beside:policy"',
    )
    with subprocess.Popen(command(tmp_path, "run", *settings), stdout=subprocess.PIPE) as run:
        try:
            eventually(lambda: run.poll() is not None or any(tmp_path.glob("run/steps/*")), 60)
        finally:
            run.terminate()
        summary = json.loads(run.stdout.read())
    assert run.returncode == 128 + signal.SIGTERM
    data = rollout.concat(rollout.load(tmp_path / "run"))
    assert len(data) == summary["steps"]
    assert set(data.env_id) == {0, 1}
    assert len(np.unique(data.extras["noise"])) == len(np.unique(data.extras["own"])) == len(data)
    assert_sound(data)
