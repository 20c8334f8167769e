"""`episodes` against a life-by-life join, and large frames."""

import random
import zlib
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import rollout
from rollout import _tree as tree
from rollout.dataset import lives
from rollout.dataset.checksums import Checked
from tests.support import games
from tests.support.envs import Noisy
from tests.support.rollouts import assert_same, numbered, store

COLUMNS = (
    *("obs", "next_obs", "action", "reward", "step", "next_row", "extras", "infos"),
    *("global_state", "next_global_state", "tails", "episodes"),
)


def recurrent(batch):
    state = np.ones(len(batch)) if batch.state is None else batch.state + 1
    return rollout.Act(batch.step % 3, {"value": state * 2}, state)


@pytest.fixture(scope="module", params=["plain", "edited", "turns"])
def written(request):
    turns = request.param == "turns"
    make = partial(games.Scramble, parts=(2,)) if turns else Noisy
    with rollout.Pool(make, 6, num_workers=0, seed=0, global_state=turns) as pool:
        collector = rollout.Collector(pool, games.policy if turns else recurrent)
        parts = [collector.collect(steps=steps) for steps in (1, 3, 1, 1, 7, 2, 1, 9, 2, 1)]
    for data in parts[2:7] if request.param == "edited" else ():
        data.obs = tree.map_arrays(np.zeros_like, data.obs)
    return parts


@pytest.mark.parametrize("piece_bytes", [0, 400, lives.PIECE_BYTES])
def test_each_life_is_the_join_of_its_rows(tmp_path, monkeypatch, written, piece_bytes):
    monkeypatch.setattr(lives, "PIECE_BYTES", piece_bytes)
    store(tmp_path, written)
    dataset = rollout.load(tmp_path)
    found = list(dataset.episodes(partial=True))
    assert sorted(life.life[0] for life in found) == sorted(set(rollout.concat(written).life))
    for life in found:
        pieces = [data[data.life == life.life[0]] for data in written]
        first = next(at for at, piece in enumerate(pieces) if len(piece))
        truth = rollout.concat(pieces[first:])
        for name in (*COLUMNS, "t"):
            assert_same(getattr(life, name), getattr(truth, name), name)
    ended = [life for data in written for life in data.episodes.life[data.episodes.lengths > 0]]
    assert [life.life[0] for life in dataset.episodes()] == ended


@pytest.mark.parametrize("cuts", [(2,), (1, 2), (4, 5), (1, 2, 3, 4, 5)])
def test_an_episode_that_is_written_again_comes_again(tmp_path, cuts):
    data = numbered(1, rows=6)
    store(tmp_path, [data[rows] for rows in np.split(np.arange(6), cuts)] * 4)
    found = [life.next_obs for life in rollout.load(tmp_path).episodes()]
    assert_same(found, [data.next_obs] * 4)


def test_lives_are_joined_in_bulk(tmp_path, monkeypatch):
    with rollout.Pool(Noisy, 64, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, recurrent)
        store(tmp_path, [collector.collect(steps=2) for _ in range(10)])
    joins = []
    monkeypatch.setattr(lives, "concat", lambda parts: joins.append(1) or rollout.concat(parts))
    assert len(list(rollout.load(tmp_path).episodes())) > 64
    assert len(joins) <= 10


def test_large_frames_are_compressed_only_if_that_shrinks_them(tmp_path):
    noise = numbered(1, width=2_000_003)
    flat = numbered(2, width=2_000_003, obs=np.ones_like(noise.obs))
    store(tmp_path, [noise, flat, noise])
    dataset = rollout.load(tmp_path)
    assert_same(list(dataset), [noise, flat, noise])
    assert dataset.verify() == []
    [file] = tmp_path.glob("steps/*.arrow")
    assert file.stat().st_size < 2.1 * noise.obs.nbytes
    assert noise.obs.tobytes() in file.read_bytes()
    frames = pa.ipc.open_file(file).read_all()["obs"]
    assert [chunk.values.to_numpy().sum() for chunk in frames.chunks] == [
        data.obs.sum() for data in (noise, flat, noise)
    ]


def test_the_checksum_of_a_growing_file_is_zlibs():
    rng = random.Random(0)
    for size in (0, 5, 1 << 18, *(rng.randrange(1 << 21) for _ in range(8))):
        start, rest = rng.randbytes(rng.randrange(3)), rng.randbytes(size)
        appended = Checked.of(rest[:7], rest[7:])
        assert appended.crc32_after(zlib.crc32(start)) == zlib.crc32(start + rest)
