"""What a type checker knows about a program that has no annotations, and what pickles name."""

import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

import rollout
from rollout._pool.annotations import PoolOptions

# `assert_type` fails on `Any`, and each `type: ignore` fails unless its line has that error.
PROGRAM = """
from fractions import Fraction
from typing import Any

import numpy as np
from typing_extensions import assert_type

import rollout
import rollout.ray
import rollout.torch
from rollout import Batch, Episodes, Ragged, Rollout
from rollout.dataset import Dataset, Writer

pool = rollout.Pool("CartPole-v1")
assert_type(pool.recv().outcomes.reward, np.ndarray)
assert_type(pool.recv().cut.env_id, np.ndarray)
assert_type(pool.recv().infos[0], dict[str, Any])
assert_type(pool.recv().metrics["goals"].sum, float)
assert_type(pool.waiting(), Batch)
assert_type(pool.apply(str), list[Any])
assert_type(pool.apply(str, wait=False).result(), list[Any])

collector = rollout.Collector(pool, lambda batch: batch.obs)
data = assert_type(collector.collect(steps=1), Rollout)
collector.collect(steps=1).action
assert_type(collector.flush(), Rollout)
assert_type(collector.evaluate(1, watch=lambda so_far: assert_type(so_far, Episodes)), Episodes)
assert_type(data[:2].episodes[:1].returns, np.ndarray)
assert_type(data.bootstrap, Batch)
assert_type(rollout.concat([data, data]), Rollout)
assert_type(rollout.gae(data, [], []), tuple[np.ndarray, np.ndarray])
assert_type(Ragged.from_lengths(np.zeros(3), [1, 2])[:1], Ragged)
rollout.register_codec(Fraction, lambda f: bytes(f.numerator), lambda b: Fraction(len(b)))

with rollout.Pool("CartPole-v1", 4, num_workers=2, seed=0) as plain:
    assert_type(plain.recv(), Batch)

policies = {"a": lambda batch: batch.obs}
with rollout.Pool("CartPole-v1", roles=lambda env_id, agent_id: "a", ordered=True) as teams:
    assert_type(teams.recv(), dict[str, Batch])
    by_role = rollout.Collector(teams, policies, record=["a"])
    assert_type(rollout.concat([by_role.collect(total=1)]), dict[str, Rollout])
    assert_type(by_role.evaluate(1), dict[str, Episodes])

def policy(module: Any) -> rollout.torch.Policy:
    return rollout.torch.Policy(module, threads=2)

with rollout.ray.Collector("CartPole-v1", policy(None), actors=2, num_envs=4) as cluster:
    assert_type(cluster.collect(steps=1), Rollout)
    assert_type(cluster.evaluate(1), Episodes)
with rollout.ray.Collector("CartPole-v1", policies, actors=2, roles=lambda e, a: "a") as league:
    assert_type(league.flush(), dict[str, Rollout])

with Writer("folder") as writer:
    assert_type(writer, Writer)
dataset = assert_type(rollout.load("folder"), Dataset)
assert_type(next(dataset.episodes()), Rollout)
for written in dataset:
    written.reward, written["a"].reward
    written.rewards  # type: ignore[union-attr]
assert_type(rollout.run(rollout.Config.load("run.toml")).steps, int)

def bare(pool: rollout.Pool, collector: rollout.Collector) -> None:
    assert_type(rollout.Collector(pool, lambda batch: 0).collect(steps=1), Rollout)

bare(pool, collector)
bare(teams, by_role)

pool.recv().outcomes.rewards  # type: ignore[attr-defined]
collector.collect(steps=1).actions  # type: ignore[attr-defined]
teams.recv().obs  # type: ignore[attr-defined]
rollout.Collector(pool, lambda batch: batch.ob)  # type: ignore[attr-defined]
rollout.Poll  # type: ignore[attr-defined]
rollout.Pool("CartPole-v1", workers=2)  # type: ignore[call-overload]
rollout.ray.Collector("CartPole-v1", policy(None), actors=2, lags=1)  # type: ignore[call-overload]
"""

# Reading these libraries would take most of a minute.
CONFIG = """
[mypy]
strict = True
follow_imports = silent
ignore_missing_imports = True
[mypy-gymnasium.*,pyarrow.*,ray.*,rich.*,torch.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


def test_mypy_knows_results_and_refuses_misspellings(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    options = "--config-file", tmp_path / "mypy.ini", "--cache-dir", ".mypy_cache/test_types"
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "program.py"],
        cwd=Path(rollout.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_overloads_of_pool_take_all_its_keywords():
    spelt_out = {"env", "num_envs", "roles", "seed", "first_env_id"}
    assert set(inspect.signature(rollout.Pool).parameters) == {
        *spelt_out,
        *PoolOptions.__annotations__,
    }


def test_pickles_name_public_classes_by_their_public_module():
    with rollout.Pool("CartPole-v1", num_workers=0) as pool:
        batch = pool.recv()
        data = rollout.Collector(pool, lambda batch: np.zeros(len(batch), int)).collect(steps=2)
    for value in (batch, data, data.episodes, rollout.Act(0), rollout.Ragged(np.zeros(1), [0, 1])):
        pickled = pickle.dumps(value, protocol=2)  # which spells out each class as text
        assert f"crollout\n{type(value).__name__}\n".encode() in pickled
        assert type(pickle.loads(pickled)) is type(value)
