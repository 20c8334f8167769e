"""Short runs of the soak and the fuzz, and proof that the soak's checks can fail."""

import json
import subprocess
import sys

import numpy as np
import pytest

import rollout
from tests import ROOT
from tests.stress.soak_env import Broken, Chain, Ledger, Transitions


def figures(*arguments):
    command = [sys.executable, "-m", *arguments]
    return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=170))


@pytest.mark.parametrize("steps, frames", [(300_000, "--no-frames"), (30_000, "--frames")])
def test_a_short_soak(steps, frames):
    found = figures("tests.stress.soak", f"--steps={steps}", "--faults=12", frames)
    assert found["steps"] >= steps
    assert sum(found["faults"].values()) >= 12
    assert found["restarts"] >= 5


def test_a_short_soak_of_actors():
    found = figures("tests.stress.soak_actors", "--steps=100000", "--faults=12")
    assert found["steps"] >= 100_000
    assert found["faults"]["kill actor"] == 3
    assert found["restarts"] >= 5


def test_a_short_fuzz():
    for endings in figures("tests.stress.fuzz", "--pools=300", "--values=20000").values():
        assert endings["CorruptRecord"] and endings["no error"]


@pytest.fixture(scope="module")
def sound():
    with rollout.Pool(Chain, 1, num_workers=0, seed=0) as pool:
        data = rollout.Collector(pool, lambda batch: batch.step % 5).collect(steps=300)
    data = Transitions(*(getattr(data, name) for name in Transitions._fields))
    Ledger(1).add(data)
    return data


@pytest.mark.parametrize("rows", [np.r_[:50, 51:300], np.r_[:51, 50:300], np.r_[1:300]])
def test_the_soak_notices_a_lost_or_repeated_transition(sound, rows):
    with pytest.raises(Broken, match="lost or repeated"):
        Ledger(1).add(Transitions(*(column[rows] for column in sound)))


@pytest.mark.parametrize("name", Transitions._fields[1:])
def test_the_soak_notices_a_wrong_value(sound, name):
    column = getattr(sound, name).copy()
    column[50] = np.logical_not(column[50])
    with pytest.raises(Broken):
        Ledger(1).add(sound._replace(**{name: column}))
