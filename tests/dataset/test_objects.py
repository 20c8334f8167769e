"""What comes back of objects, containers and spaces that are not plain data."""

import array
import collections
import copy
import datetime as dt
import pickle
import sys
import types
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import msgspec
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import rollout
from rollout import _tree as tree
from rollout._data.batch import Infos
from rollout._data.snapshots import restored
from rollout.dataset import DatasetError, DatasetWarning, StandIn, values
from tests.support.rollouts import assert_same, numbered, store


def through_json(value):
    return values.decode(msgspec.json.decode(msgspec.json.encode(values.Encoder(id)(value))))


def through_dataset(path, value):
    """As a final info, and in a column."""
    column = {"x": tree.objects([value] * 3)}
    store(path, [numbered(1, final_infos=Infos.of([{"x": value}]), infos=column)])
    (data,) = rollout.load(path)
    return data.episodes.infos[0]["x"], data.infos["x"][2]


STANDARD = [
    collections.OrderedDict([("b", 1), (2, Decimal("1.10"))]),
    collections.Counter("abb"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, (2,)], maxlen=5),
    collections.ChainMap({"a": 1}, {"a": 2}),
    collections.UserDict(a=1),
    collections.UserList([1]),
    types.MappingProxyType({"a": 1}),
    types.SimpleNamespace(when=dt.date(1, 1, 1)),
    array.array("f", [0.1]),
    bytearray(b"\0\xff"),
    range(2**70, 0, -3),
    slice(None, 2),
    dt.time(1, 2, 3, 4, dt.timezone.utc),
    dt.datetime(2020, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
    dt.timedelta(-1, 2, 3),
    dt.timezone(dt.timedelta(hours=-3)),
    Decimal("-0.00"),
    Fraction(1, 3),
    uuid.UUID(int=7),
    Path("a/é \udcff"),
    PureWindowsPath("C:/a"),
    {dt.date(2020, 1, 2): {Decimal(1)}},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", STANDARD, ids=lambda value: type(value).__name__)
def test_standard_types_come_back_equal(tmp_path, value):
    for found in through_dataset(tmp_path, value):
        assert (type(found), found, repr(found)) == (type(value), value, repr(value))


ZONES = st.none() | st.timezone_keys(allow_prefix=False).filter(
    available_timezones().__contains__
).map(ZoneInfo)


@given(st.datetimes(timezones=ZONES) | st.times(timezones=ZONES) | st.timedeltas() | st.decimals())
def test_any_time_or_decimal_comes_back(value):
    assert repr(through_json(value)) == repr(value)


class Body:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = ("__hidden", "unset", "x")

    def __init__(self):
        self.x, self.__hidden = 1, 2


def test_a_plain_object_keeps_its_fields(tmp_path):
    body = Body(qpos=np.arange(3.0), door=Body(type="door", value=2), slotted=Slotted())
    with pytest.warns(DatasetWarning):
        both = through_dataset(tmp_path / "first", body)
    for found in (*both, *through_dataset(tmp_path / "again", copy.deepcopy(both[0]))):
        assert isinstance(found, StandIn) and found.type == f"{__name__}.Body"
        assert found.qpos.tolist() == found.value["qpos"].tolist() == [0, 1, 2]
        assert (found.door.type, found.door.value) == ("door", 2)
        assert vars(found.slotted) == {"x": 1, "_Slotted__hidden": 2}
        with pytest.raises(AttributeError, match="no field 'qvel'"):
            _ = found.qvel


def test_objects_that_all_refer_to_each_other_are_stored_once():
    bodies = [Body(number=number) for number in range(20)]
    for body in bodies:
        body.others = [other for other in bodies if other is not body]
    found = through_json(bodies)
    assert [body.number for body in found] == list(range(20))
    assert found[3].others[0] is found[0]
    assert "'number': 3" in repr(found[3])


def test_objects_with_equal_fields_stay_apart_as_keys():
    found = through_json({Body(at=np.zeros(2)): number for number in range(3)})
    assert list(found.values()) == [0, 1, 2]


@pytest.mark.parametrize("wrap", [lambda chain: chain, lambda chain: [chain]])
def test_a_chain_too_long_to_store_is_cut(wrap):
    chain = None
    for _ in range(2000):
        chain = Body(next=chain)
    assert "StandIn" in repr(through_json(wrap(chain)))


def test_names_in_a_file_are_never_imported_or_called(tmp_path, monkeypatch):
    (tmp_path / "bait.py").write_text("def Thing(*_): raise SystemExit\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = values.decode(
        [
            {"$object": ["bait.Thing", 0, [["x", 1]]]},
            {"$namedtuple": ["bait.Thing", ["x", "y=exit()"], [1, 2]]},
            {"$standard": ["defaultdict", "bait.Thing", {}]},
            {"$standard": ["datetime", "2020-01-02T00:00:00+01:00", 0, "bait/Thing"]},
        ]
    )
    assert pickle.loads(pickle.dumps(found))[1:3] == [(1, 2), {}]
    with pytest.raises(KeyError):
        values.decode({"$standard": ["bait.Thing"]})
    with pytest.raises(DatasetError, match="without objects"):
        values.decode({"$array": ["|O", [1], "AAAAAAAAAAA="]})
    assert "bait" not in sys.modules


class Memory(NamedTuple):
    h: Any
    c: Any


def test_a_named_tuple_comes_back_as_one(tmp_path):
    for found in through_dataset(tmp_path, Memory(1, "a")):
        assert (found, found.c, repr(found)) == (Memory(1, "a"), "a", "Memory(h=1, c='a')")


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_state_and_extras_may_nest_in_any_container(tmp_path, rows):
    def nested(h):
        tensors = TensorDict({"h": torch.from_numpy(h)}, batch_size=[len(h)])
        return types.MappingProxyType({"a": [h, h + 1], "b": [Memory(h, [h]), []], "c": tensors})

    data, h = numbered(1, rows=rows), np.arange(2.0 * rows).reshape(rows, 2)
    data.extras, data.tails.state = nested(h), nested(h[:1])
    store(tmp_path, [data])
    (found,) = rollout.load(tmp_path)
    for kept, part in (found.extras, h), (restored(found.containers, found.tails.state), h[:1]):
        assert_same([kept["a"], kept["c"]], [[part, part + 1], {"h": part}])
        memory, empty = pickle.loads(pickle.dumps(kept["b"]))
        assert_same([memory.h, memory.c, empty], [part, [part], []])


def test_a_list_with_an_item_for_each_row_is_a_column(tmp_path):
    store(tmp_path, [numbered(1, extras={"a": [1, 2, 3], "b": [None] * 3, "c": [np.ones(2)] * 3})])
    expected = {"a": np.array([1, 2, 3]), "b": tree.objects([None] * 3), "c": np.ones((3, 2))}
    assert_same(next(iter(rollout.load(tmp_path))).extras, expected)


class Words(spaces.Space):
    pass


@pytest.mark.parametrize(
    ("nest", "inner"),
    [
        (lambda s: spaces.Dict(a=s), lambda s: s["a"]),
        (lambda s: spaces.Tuple([spaces.Discrete(2), s]), lambda s: s[1]),
        (lambda s: spaces.OneOf([s, spaces.Discrete(2)]), lambda s: s[0]),
        (spaces.Sequence, lambda s: s.feature_space),
        (lambda s: spaces.Sequence(spaces.Dict(a=s), stack=True), lambda s: s.feature_space["a"]),
    ],
)
def test_a_custom_space_opens_inside_any_other(tmp_path, nest, inner):
    space = nest(Words())
    store(tmp_path, [numbered(1)], both=(space, space))
    found = rollout.load(tmp_path).observation_space
    assert (type(found), inner(found)) == (type(space), StandIn(f"{__name__}.Words", None))
    assert pickle.loads(pickle.dumps(found)) == found
    assert store(tmp_path, [numbered(2)], resume=True, both=(found, space)).rows == 6
