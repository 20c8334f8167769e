"""Rollouts to store, and a strict comparison of what comes back."""

import dataclasses

import numpy as np
from gymnasium import spaces

from rollout import Episodes, Ragged, Rollout
from rollout._data.batch import Infos
from rollout._data.tails import Tails
from rollout.dataset import Writer

SPACES = spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(3)


def numbered(number, rows=3, width=2, **changes):
    """One whole episode that depends only on its arguments, and does not compress."""
    obs = np.random.default_rng(number).integers(256, size=(rows + 1, width), dtype=np.uint8)
    step, zeros = np.arange(rows), np.zeros(rows, np.int64)
    infos = changes.pop("final_infos", Infos.of([{"number": number}]))
    tails = Tails(obs[-1:], None, infos, np.array([0], object))
    totals = np.array([float(number * rows)]), np.array([rows]), np.array([True])
    episodes = Episodes(
        zeros[:1], zeros[:1], np.array([number]), *totals, infos, totals[0], step[-1:]
    )
    columns = {
        "obs": obs[:-1],
        "action": step % 3,
        "reward": np.full(rows, float(number)),
        "terminated": step == rows - 1,
        "truncated": np.zeros(rows, bool),
        "env_id": zeros,
        "agent": zeros,
        "t": step,
        "life": zeros + number,
        "step": step,
        "next_row": np.append(step[1:], -1),
        "extras": {},
        "infos": {},
    }
    return Rollout(**columns | changes, ends=(tails, episodes), clock=number)


def store(path, rollouts, config=None, resume=False, both=SPACES):
    with Writer(path, config, resume) as writer:
        for data in rollouts:
            writer.write(data, *both)
    return writer


def assert_same(found, expected, path="data"):
    """Equal in types, dtypes, shapes, the order of keys and every bit of every number."""
    assert type(found) is type(expected), path
    if isinstance(expected, Rollout):
        assert_same(found.__getstate__(), expected.__getstate__(), path)
    elif isinstance(expected, Ragged):
        assert_same((found.values, found.offsets), (expected.values, expected.offsets), path)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(found), vars(expected), path)
    elif isinstance(expected, dict):
        assert list(found) == list(expected), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple | Infos):
        assert len(found) == len(expected), path
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}[{at}]")
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), path
        assert found.flags.writeable, path
        if expected.dtype.hasobject:
            assert_same(list(found.flat), list(expected.flat), path)
        else:
            assert found.tobytes() == expected.tobytes(), path
    elif isinstance(expected, float | complex | np.generic):
        assert repr(found) == repr(expected), path  # tells -0.0 from 0.0, and matches NaN
    else:
        assert found == expected, path


def files_of(path):
    return {str(file): file.read_bytes() for file in path.rglob("*") if file.is_file()}
