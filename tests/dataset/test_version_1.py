"""The fixtures were written by format version 1, and must stay readable. Never write them again.

The first run of `dataset-v1` has two writes; its second has one, and was killed.
"""

import shutil
from argparse import Namespace
from collections import OrderedDict
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces

import rollout
from rollout import Ragged
from rollout import _tree as tree
from rollout.cli import main
from rollout.dataset import DatasetError, StandIn, Writer, manifest
from tests.support.rollouts import assert_same

PATH = Path(__file__).parents[1] / "fixtures" / "dataset-v1"
MINIGRID = PATH.with_name("dataset-v1-minigrid")
CONFIG = {"seed": 5, "env": {"factory": "game:make"}}


def listed(table, names):
    return [getattr(table, name).tolist() for name in names.split()]


def test_what_it_says_of_itself():
    dataset = rollout.load(PATH)
    assert (len(dataset), dataset.roles, dataset.verify()) == (5, ["hunter", "prey"], [])
    assert dataset.configs == [CONFIG, CONFIG | {"pool": {"num_workers": 1}}]
    assert dataset.observation_space == {
        "hunter": spaces.Dict(
            image=spaces.Box(0, 255, (2, 2), np.uint8),
            seen=spaces.Sequence(spaces.Box(-np.inf, 1, (2,)), stack=True),
            word=spaces.Text(4, charset="abé"),
        ),
        "prey": spaces.OneOf([spaces.Discrete(4), spaces.Text(2, charset="xy")]),
    }
    assert dataset.action_space == {
        "hunter": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
        "prey": spaces.MultiDiscrete([2, 5]),
    }
    sizes = [{role: len(data) for role, data in write.items()} for write in dataset]
    assert sizes == [{"hunter": 2, "prey": 1}, {"hunter": 1, "prey": 0}, {"prey": 1}]


def test_an_episode_that_spans_two_writes():
    (life,) = rollout.load(PATH).episodes("hunter")
    images = np.uint8([[[0, 1], [2, 3]], [[10, 11], [12, 13]], [[20, 21], [22, 23]]])
    seen = Ragged(np.float32([[0.5, -1], [0.25, 0], [1, 1]]), np.array([0, 0, 2, 3]))
    assert_same(life.obs, {"image": images, "seen": seen, "word": tree.objects(["a", "bé", "ab"])})
    assert_same(life.action, (np.array([-1, 1, 0]), np.int8([[0, 1], [1, 1], [0, 0]])))
    assert life.reward.tolist() == [0.5, -2, 4]
    assert listed(life, "terminated truncated") == [[False, False, True], [False] * 3]
    assert listed(life, "env_id agent life") == [[3] * 3, [0] * 3, [100] * 3]
    assert listed(life, "t step next_row") == [[0, 1, 2], [0, 1, 2], [1, 2, -1]]
    extras = {"logp": np.float32([-0.25, -1.5, -3]), "z": np.complex64([1j, 2, 0])}
    assert_same(life.extras, extras | {"none": np.zeros((3, 0))})
    assert life.infos["note"].tolist() == [None, [1, "x"], "won"]
    assert life.next_obs["image"][-1].tolist() == [[30, 31], [32, 33]]
    assert_same(life.tails.state, {"h": np.float32([[3, 4]])})
    assert life.tails.agent_ids.tolist() == ["hunter_0"]
    assert listed(life.episodes, "life returns lengths terminated") == [[100], [2.5], [3], [True]]
    expected = {
        "none": None,
        "flag": True,
        "big": 2**70,
        "inf": -np.inf,
        "lone": "\ud800",
        "bytes": b"\x00\xff",
        "complex": 1 - 2j,
        "tuple": (1, [2.0]),
        "set": {3},
        "frozen": frozenset({4}),
        "keys": {1: "a", "$b": 2},
        "array": np.int16([[1, 2]]),
        "objects": tree.objects(["a", 1]),
        "scalar": np.float32(1.5),
        "ragged": Ragged(np.array([7]), np.array([0, 0, 1])),
        "graph": spaces.GraphInstance(np.array([1]), None, None),
        "odd": StandIn("game.Ball", {"x": 1}),
        "coded": StandIn("fractions.Fraction", b"1/3"),
    }
    assert_same([life.tails.infos[0], life.episodes.infos[0]], [expected, expected])


def test_the_run_that_was_killed():
    _, life = rollout.load(PATH).episodes("prey")
    assert_same(life.obs, tree.objects([(np.int64(0), np.int64(2))]))
    assert_same(life.next_obs, tree.objects([(np.int64(1), "xy")]))
    assert listed(life, "action life truncated") == [[[1, 4]], [201], [True]]
    assert life.bootstrap.agent_ids == [("prey", 7)]
    assert (life.bootstrap.state, life.bootstrap.infos[0]) == (None, {"n": 201})


def test_pyarrow_reads_an_unfinished_file_as_a_stream():
    with open(PATH / "steps/role=prey/000001-000.arrow.partial", "rb") as stream:
        stream.seek(8)
        assert pa.ipc.open_stream(stream).read_all()["action"].to_pylist() == [[1, 4]]


def test_it_can_be_resumed(polars, tmp_path):
    copy = shutil.copytree(PATH, tmp_path / "copy")
    with Writer(copy, CONFIG, resume=True) as writer:
        old = rollout.load(PATH)
        writer.write(list(old)[2], old.observation_space, old.action_space)
    assert (writer.run_number, writer.rows) == (2, 6)
    assert polars.read_ipc(copy / "steps/role=prey/*.arrow")["life"].to_list() == [101, 201, 201]
    assert (manifest.version(PATH), manifest.version(copy)) == (1, 2)
    assert_same(list(rollout.load(copy))[:3], list(old))


def test_a_custom_space_inside_a_dict(capsys):
    dataset = rollout.load(MINIGRID)
    assert dataset.observation_space == spaces.Dict(
        direction=spaces.Discrete(4),
        image=spaces.Box(0, 255, (7, 7, 3), np.uint8),
        mission=dataset.observation_space["mission"],
    )
    mission = dataset.observation_space["mission"]
    assert mission == StandIn("minigrid.core.mission.MissionSpace", None)
    (life,) = dataset.episodes()
    assert life.next_obs["mission"].tolist() == ["get to the green goal square"] * 5
    assert life.action.tolist() == [2, 2, 1, 2, 2]
    assert main(["inspect", str(MINIGRID)]) == 0
    said = capsys.readouterr().out
    assert "format version 1" in said and "MissionSpace" in said


def test_a_config_that_was_stored_with_stand_ins_still_resumes(tmp_path):
    copy = shutil.copytree(MINIGRID, tmp_path / "copy")
    config = {
        "logs": [Path("logs")],
        "day": date(2020, 1, 2),
        "sizes": OrderedDict(a=1),
        "arguments": Namespace(rate=0.5),
    }
    assert rollout.load(copy).config["day"] == StandIn("datetime.date", repr(config["day"]))
    for key, other in ("logs", [Path("x")]), ("day", date(2020, 1, 3)), ("sizes", OrderedDict(a=2)):
        with pytest.raises(DatasetError, match=f"different {key}"):
            Writer(copy, config | {key: other}, resume=True)
    with Writer(copy, config, resume=True) as writer:
        assert writer.run_number == 1
