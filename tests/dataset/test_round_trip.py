import collections
import dataclasses
import enum
import json
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from mpe2 import simple_adversary_v3

import rollout
from rollout import Episodes, Ragged, Rollout
from rollout import _tree as tree
from rollout._codec import codecs
from rollout._data.batch import Infos
from rollout._data.tails import Tails
from rollout.dataset import DatasetError, DatasetWarning, StandIn, Writer
from rollout.dataset import store as storing
from tests.support.envs import Echo, Noisy
from tests.support.rollouts import SPACES, assert_same, numbered, store

DTYPES = arrays.scalar_dtypes() | st.sampled_from(["U3", "S2", "i2,f4"]).map(np.dtype)
TEXT = st.text(st.characters() | st.sampled_from("$\ud800\udc00\0"), max_size=4)
KEYS = TEXT | st.integers(-2, 2) | st.tuples(st.integers(0, 1))
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
VALUES = st.recursive(
    st.one_of(
        *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers()),
        *(TEXT, st.binary(max_size=4), st.sets(KEYS, max_size=2), st.frozensets(KEYS, max_size=2)),
        arrays.arrays(DTYPES, SHAPES),
        arrays.arrays(DTYPES, ()).map(lambda array: array[()]),
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.lists(inner, max_size=2).map(tree.objects),
        st.dictionaries(KEYS, inner, max_size=2),
    ),
    max_leaves=3,
)


def objects(rows, items):
    return st.lists(items, min_size=rows, max_size=rows).map(tree.objects)


@st.composite
def trees(draw, rows, depth=2):
    kind = draw(
        st.sampled_from(["array", "text", "objects", "dict", "tuple", "ragged"][: 3 + 3 * depth])
    )
    if kind == "array":
        array = draw(arrays.arrays(DTYPES, (rows, *draw(SHAPES))))
        return array[::-1] if draw(st.booleans()) else array
    if kind in ("text", "objects"):
        return draw(objects(rows, TEXT if kind == "text" else VALUES))
    if kind == "ragged":
        lengths = draw(st.lists(st.integers(0, 2), min_size=rows, max_size=rows))
        return Ragged.from_lengths(draw(trees(sum(lengths), depth - 1)), lengths)
    parts = draw(st.dictionaries(KEYS, trees(rows, depth - 1), max_size=2))
    return parts if kind == "dict" else tuple(parts.values())


@st.composite
def rollouts(draw):
    def column(dtype, rows, elements=None):
        return draw(arrays.arrays(dtype, rows, elements=elements))

    def infos(rows):
        return Infos.of(draw(objects(rows, st.dictionaries(KEYS, VALUES, max_size=2))))

    rows, ended = draw(st.integers(0, 4)), draw(st.integers(0, 2))
    next_row = column(np.int64, rows, st.integers(-1, 1))
    last = int((next_row < 0).sum())
    state = draw(st.none() | trees(last, 1))
    tails = Tails(draw(trees(last)), state, infos(last), draw(objects(last, KEYS)))
    dtypes = np.int64, np.int64, np.int64, float, np.int64, bool
    scores = column(float, ended), column(np.int64, ended)
    return Rollout(
        **{name: draw(trees(rows)) for name in ("obs", "action")},
        **{name: column(np.int64, rows) for name in ("env_id", "agent", "t", "life", "step")},
        **{name: column(bool, rows) for name in ("terminated", "truncated")},
        reward=column(float, rows),
        next_row=next_row,
        extras=draw(st.dictionaries(TEXT, trees(rows, 1), max_size=2)),
        infos=draw(st.dictionaries(TEXT, trees(rows, 0), max_size=1)),
        ends=(tails, Episodes(*(column(dtype, ended) for dtype in dtypes), infos(ended), *scores)),
        clock=draw(st.integers(0, 2**128)),
    )


@settings(max_examples=60)
@given(st.lists(rollouts(), min_size=1, max_size=2))
def test_random_rollouts_come_back_exactly(written):
    with tempfile.TemporaryDirectory() as folder:
        store(folder, written)
        dataset = rollout.load(folder)
        assert_same(list(dataset), written)
        assert len(dataset) == sum(map(len, written))
        for path in Path(folder).rglob("*.arrow"):
            pa.ipc.open_file(path).read_all().validate(full=True)


@settings(max_examples=12)
@given(st.lists(st.dictionaries(TEXT, rollouts(), min_size=1, max_size=2), min_size=1, max_size=2))
def test_random_rollouts_by_role_come_back_exactly(written):
    written = [{ascii(role)[1:-1]: data for role, data in each.items()} for each in written]
    roles = [role for each in written for role in each]
    with tempfile.TemporaryDirectory() as folder:
        store(folder, written, both=[dict.fromkeys(roles, space) for space in SPACES])
        assert_same(list(rollout.load(folder)), written)


BOX = spaces.Box(np.float32([-np.inf, 0]), np.float32([1.1, np.inf]))
EVERY_SPACE = [
    spaces.Box(0, 255, (4, 5, 3), np.uint8),
    spaces.Box(0, 1, (2,), bool),
    spaces.Box(0, 1, (0, 3)),
    spaces.Discrete(3, start=-1, dtype=np.int8),
    spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, 1], [2, 3]]),
    spaces.Dict([("z", spaces.MultiBinary([2, 2])), ("a", spaces.Tuple([BOX, spaces.Text(3)]))]),
    spaces.MultiBinary(3),
    spaces.Text(5, min_length=0, charset="aé$\n"),
    spaces.OneOf([BOX, spaces.Text(2), spaces.Graph(BOX, spaces.Discrete(2))]),
    spaces.Graph(BOX, spaces.Discrete(4)),
    spaces.Graph(BOX, None),
    spaces.Sequence(spaces.Dict(a=spaces.Sequence(BOX, stack=True), b=spaces.Text(2))),
]


@pytest.mark.parametrize("space", EVERY_SPACE, ids=lambda space: type(space).__name__)
def test_every_space_and_its_data_come_back(polars, tmp_path, space):
    with rollout.Pool(lambda: TimeLimit(Echo(space), 4), 3, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, lambda batch: batch.obs)
        written = [collector.collect(steps=5) for _ in range(2)]
    store(tmp_path, written, both=(space, space))
    dataset = rollout.load(tmp_path)
    assert_same(list(dataset), written)
    assert dataset.observation_space == dataset.action_space == space
    assert repr(dataset.observation_space) == repr(space)
    assert [len(life) for life in dataset.episodes()] == [4] * 6
    assert polars.read_ipc(tmp_path / "steps/*.arrow").height == 30


def recurrent(batch):
    state = np.ones(len(batch)) if batch.state is None else batch.state + 1
    return rollout.Act(batch.step % 3, {"value": state * 2}, state)


def test_episodes_are_whole_across_rollouts_files_and_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "PART_BYTES", 1)
    expected = []
    for resume in (False, True):  # with one seed, so that both runs have the same life ids
        with rollout.Pool(Noisy, 3, seed=0) as pool:
            collector = rollout.Collector(pool, recurrent)
            written = [collector.collect(steps=3) for _ in range(12)]
        store(tmp_path, written, resume=resume, both=(Noisy.observation_space, Noisy.action_space))
        everything = rollout.concat(written)
        expected += [everything[everything.life == life] for life in everything.episodes.life]
    dataset = rollout.load(tmp_path)
    assert len(list(tmp_path.glob("steps/*.arrow"))) == 24
    found = list(dataset.episodes())
    assert len(found) == len(expected)
    assert max(map(len, found)) > 6
    for life, truth in zip(found, expected, strict=True):
        for name in ("obs", "next_obs", "action", "reward", "step", "extras", "tails", "episodes"):
            assert_same(getattr(life, name), getattr(truth, name), name)
    assert sum(map(len, found)) < sum(map(len, dataset.episodes(partial=True))) == len(dataset)


def test_an_episode_with_a_gap_is_not_whole(tmp_path):
    data = numbered(1, rows=6)
    store(tmp_path, [data[:2], data[3:], numbered(2)])
    dataset = rollout.load(tmp_path)
    assert [life.life[0] for life in dataset.episodes()] == [2]
    steps = [life.step.tolist() for life in dataset.episodes(partial=True)]
    assert steps == [[0, 1], [3, 4, 5], [0, 1, 2]]


def test_every_row_of_a_selection_comes_once_with_its_successor(tmp_path):
    data = numbered(1, rows=4)[[3, 0, 0, 1, 2]]
    store(tmp_path, [data])
    lives = list(rollout.load(tmp_path).episodes(partial=True))
    found, expected = (
        sorted(
            (o.tobytes(), n.tobytes())
            for d in parts
            for o, n in zip(d.obs, d.next_obs, strict=True)
        )
        for parts in (lives, [data])
    )
    assert found == expected


def test_several_agents_and_roles(polars, tmp_path):
    def make():
        return simple_adversary_v3.parallel_env(max_cycles=5)

    with rollout.Pool(make, 2, seed=0, roles=lambda _, agent: agent.split("_")[0]) as pool:
        collector = rollout.Collector(pool, dict.fromkeys(["agent", "adversary"], recurrent))
        written = [collector.collect(steps=4) for _ in range(3)]
        both = pool.observation_space, pool.action_space
    store(tmp_path, written, both=both)
    dataset = rollout.load(tmp_path)
    assert_same(list(dataset), written)
    assert (dataset.observation_space, dataset.action_space) == both
    names = [life.tails.agent_ids[0] for life in dataset.episodes("agent")]
    assert names == ["agent_0", "agent_1"] * 4
    with pytest.raises(ValueError, match="expected one of the roles"):
        dataset.episodes()
    assert polars.read_ipc(tmp_path / "steps/role=adversary/*.arrow").height == 24


def test_pyarrow_and_polars_read_it_without_us(polars, tmp_path):
    written = [numbered(n, extras={"v": np.full((3, 2, 2), n)}) for n in range(5)]
    store(tmp_path, [*written[:3], numbered(9)[:0]])
    store(tmp_path, written[3:], resume=True)
    steps = polars.read_ipc(tmp_path / "steps/*.arrow")
    assert (steps["obs"].to_numpy() == np.concatenate([data.obs for data in written])).all()
    assert steps["extras"].struct["v"].to_numpy()[-1].tolist() == [[4, 4], [4, 4]]
    infos = polars.read_ipc(tmp_path / "episodes/*.arrow")["infos"]
    assert list(map(json.loads, infos)) == [{"number": n} for n in range(5)]
    tails = pa.ipc.open_file(next(tmp_path.glob("tails/000000-*.arrow")))
    assert tails.num_record_batches == 3
    assert tails.get_batch(2)["obs"].to_pylist() == written[2].tails.obs.tolist()


def test_the_caller_may_change_a_rollout_once_write_returns(tmp_path, monkeypatch):
    def make():
        lists, ragged = tree.objects([[1], [2], [3]]), Ragged.from_lengths(np.arange(3), [1] * 3)
        return numbered(1, extras={"lists": lists, "ragged": ragged, "complex": np.full(3, 1j)})

    changed, append = threading.Event(), storing.Store.append
    monkeypatch.setattr(storing.Store, "append", lambda *both: changed.wait(30) and append(*both))
    with Writer(tmp_path) as writer:
        data = make()
        writer.write(data, *SPACES)
        data.obs[:] = data.tails.obs[:] = data.terminated[:] = data.episodes.returns[:] = 0
        data.extras["lists"][0].append(2)
        data.extras["ragged"].offsets[:] = data.extras["ragged"].values[:] = 0
        data.extras["complex"][:] = 0
        data.tails.infos.blobs.clear()
        changed.set()
    assert_same(list(rollout.load(tmp_path)), [make()])


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: float


class Scores(collections.OrderedDict):
    pass


class Rude:
    def __array__(self):
        raise RuntimeError


class Homesick:
    def __reduce__(self):
        return int, ("not here",)


def test_odd_info_values_become_stand_ins_and_are_reported_once(tmp_path):
    loop = [1]
    loop.append(loop)
    odd = {"n": 1, "c": Colour.RED, "p": [Point(0.5)], "o": Scores(a=1)}
    odd |= {"error": KeyError(3), "rude": Rude(), "loop": loop}
    data = numbered(1, final_infos=Infos.of([odd]), infos={"p": tree.objects([Point(1)] * 3)})
    with pytest.warns(DatasetWarning) as caught:
        store(tmp_path, [data, data])
    assert sum("Point" in str(warning.message) for warning in caught) == 1
    found = next(iter(rollout.load(tmp_path)))
    assert found.infos["p"][0] == StandIn(f"{__name__}.Point", {"x": 1})
    info = found.episodes.infos[0]
    assert "StandIn(type='builtins.list', value='...')" in repr(info.pop("loop"))
    assert info == {
        "n": 1,
        "c": StandIn(f"{__name__}.Colour", {"name": "RED", "value": 1}),
        "p": [StandIn(f"{__name__}.Point", {"x": 0.5})],
        "o": StandIn(f"{__name__}.Scores", {"a": 1}),
        "error": StandIn("builtins.KeyError", "KeyError(3)"),
        "rude": StandIn(f"{__name__}.Rude", "..."),
    }
    store(tmp_path / "copy", [found])
    assert_same(next(iter(rollout.load(tmp_path / "copy"))).infos, found.infos)


def test_an_info_that_cannot_be_unpickled_does_not_end_the_run(tmp_path):
    with pytest.warns(DatasetWarning, match="cannot be unpickled"):
        store(tmp_path, [numbered(1, final_infos=Infos.of([{"x": Homesick()}])), numbered(2)])
    first, second = rollout.load(tmp_path)
    assert "not here" in first.episodes.infos[0]["unreadable"].value
    assert_same(second, numbered(2))


def test_observations_are_exact_or_refused(tmp_path, monkeypatch):
    data = numbered(1, obs=tree.objects([Point(1.0)] * 3))
    with Writer(tmp_path) as writer:
        with pytest.raises(DatasetError, match=r"obs holds a .*Point.*register_codec"):
            writer.write(data, *SPACES)
        monkeypatch.setattr(codecs, "registered", {})
        rollout.register_codec(Point, lambda p: str(p.x).encode(), lambda b: Point(float(b)))
        writer.write(data, spaces.Space(), SPACES[1])
    dataset = rollout.load(tmp_path)
    assert_same(list(dataset), [data])
    assert dataset.observation_space == StandIn("gymnasium.spaces.space.Space", None)
    codecs.registered.clear()
    assert next(iter(dataset)).obs[0] == StandIn(f"{__name__}.Point", b"1.0")
