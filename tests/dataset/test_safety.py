import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout.dataset import DamagedFile, DatasetError, DatasetWarning, Writer, manifest
from rollout.dataset.store import Store
from tests import ROOT
from tests.support.rollouts import SPACES, assert_same, files_of, numbered, store

CHILD = [sys.executable, "-m", "tests.dataset.child"]
CONFIG = {"seed": 1, "env": {"id": "A"}, "pool": {"num_envs": 4, "num_workers": 2}}


def run(*command):
    done = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, timeout=120)
    assert done.returncode == 0
    return done.stdout


def start(name, path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*CHILD, name, path], cwd=ROOT, text=True, **pipes)


def intact(path, **shape):
    """How many rollouts it holds, having checked that they are the first ones written."""
    dataset = rollout.load(path)
    assert_same(list(dataset), [numbered(n, **shape) for n in range(len(dataset) // 3)])
    assert dataset.verify() == []
    return len(dataset) // 3


def resumes(polars, path, **shape):
    """A resume adds to it, and leaves only finished files that other readers can open."""
    count = intact(path, **shape)
    runs = len(rollout.load(path).configs)
    assert store(path, [numbered(count, **shape)], resume=True).run_number == runs
    assert intact(path, **shape) == count + 1
    assert not list(path.rglob("*.partial"))
    lives = polars.read_ipc(path / "episodes/*.arrow")["life"]
    assert lives.to_list() == list(range(count + 1))


def test_a_writer_killed_at_random_moments_loses_nothing_that_was_stored(polars, tmp_path):
    store(tmp_path, [])
    moments, stored = random.Random(0), 0
    with start("forks", tmp_path) as parent:
        for kills in range(300):
            print(file=parent.stdin, flush=True)
            pid = int(parent.stdout.readline())
            try:
                time.sleep(moments.uniform(0, 0.1 + kills / 250))  # longer on a busy machine
                seen = len(rollout.load(tmp_path))  # while it is being written
            finally:
                os.kill(pid, signal.SIGKILL)
            assert int(parent.stdout.readline()) == signal.SIGKILL
            dataset = rollout.load(tmp_path)
            assert len(dataset) >= seen >= stored
            assert dataset.verify() == []
            stored = len(dataset)
            if kills >= 25 and stored > 100:
                break
    assert stored > 100
    resumes(polars, tmp_path, width=3000)


def test_a_writer_killed_before_any_one_step_leaves_a_dataset_that_resumes(polars, tmp_path):
    run(*CHILD, "every_step", tmp_path)
    counts = set()
    for path in tmp_path.iterdir():
        if not (path / "dataset.json").exists():
            store(path, [])
        counts.add(len(rollout.load(path)) // 3)
        resumes(polars, path)
    assert counts == {0, 1, 2, 3}


def test_an_idle_writer_commits_by_itself_and_holds_its_lock_until_it_dies(polars, tmp_path):
    with start("idle", tmp_path) as child:
        try:
            child.stdout.readline()
            deadline = time.monotonic() + 30
            while len(rollout.load(tmp_path)) < 15 and time.monotonic() < deadline:
                time.sleep(0.05)
            with pytest.raises(DatasetError, match="another run is writing"):
                Writer(tmp_path, resume=True)
        finally:
            child.kill()
        child.wait()
        assert intact(tmp_path) == 5
        resumes(polars, tmp_path)


def test_a_writer_that_is_never_closed_is_closed_at_exit(tmp_path):
    run(*CHILD, "forgetful", tmp_path)
    assert intact(tmp_path) == 5


@pytest.mark.parametrize("size", ["600k", "3m"])
def test_a_full_disk_is_reported_and_keeps_the_dataset(polars, tmp_path, size):
    disk, copy = tmp_path / "disk", tmp_path / "copy"
    disk.mkdir()
    script = 'd=$1 c=$2; shift 2; mount -t tmpfs -o size=$0 x "$d" && "$@" "$d" && cp -r "$d" "$c"'
    private = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    rows, message = run(*private, "sh", "-c", script, size, disk, copy, *CHILD, "fill").split(
        " ", 1
    )
    assert "No space left on device" in message
    assert f"holds {rows} transitions" in message
    assert int(rows) == 3 * intact(copy, width=20_000) >= {"600k": 12, "3m": 60}[size]
    resumes(polars, copy, width=20_000)


def test_a_failed_sync_reaches_the_caller_and_commits_nothing(polars, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    writer = Writer(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    writer.write(numbered(0), *SPACES)
    with pytest.raises(DatasetError, match="Input/output error; the dataset holds 0"):
        writer.close()
    monkeypatch.undo()
    assert writer.rows == 0
    resumes(polars, tmp_path)


def test_data_is_synced_before_the_manifest_lists_it(tmp_path, monkeypatch):
    synced, checked, write = {}, [], manifest.write

    def note(descriptor):
        status = os.fstat(descriptor)
        synced[status.st_ino] = status.st_size

    def check(folder, contents):
        for file in (file for part in contents.parts for file in (part.index, *part.files)):
            path = next(folder.glob(file.name + "*"))
            assert synced[path.stat().st_ino] >= file.size
            assert path.parent.stat().st_ino in synced
            checked.append(path)
        return write(folder, contents)

    monkeypatch.setattr(os, "fsync", note)
    monkeypatch.setattr(manifest, "write", check)
    store(tmp_path, map(numbered, range(3)))
    assert len(checked) >= 8


def test_memory_does_not_grow_with_the_run(tmp_path):
    short, long, reading = map(int, run(*CHILD, "memory", tmp_path).split())
    assert max(long, reading) - short < 100_000  # kB, of 2.4 GB written


def test_write_waits_for_a_slow_disk_and_ctrl_c_then_loses_nothing(tmp_path, monkeypatch):
    go, append = threading.Event(), Store.append
    monkeypatch.setattr(Store, "append", lambda *arguments: go.wait(30) and append(*arguments))
    monkeypatch.setattr("rollout.dataset.writer.QUEUE_BYTES", 1)

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)
        go.set()

    with pytest.raises(KeyboardInterrupt), Writer(tmp_path) as writer:
        writer.write(numbered(0), *SPACES)
        threading.Timer(0.3, interrupt).start()
        writer.write(numbered(1), *SPACES)
        pytest.fail("the second write did not wait")
    assert intact(tmp_path) == 2


def test_many_writes_whose_types_alternate_make_few_files(tmp_path):
    dtypes = [int, float, object] * 100
    written = [numbered(n, infos={"x": np.ones(3, dtype)}) for n, dtype in enumerate(dtypes)]
    store(tmp_path, written)
    assert len(list(tmp_path.rglob("*.arrow"))) == 5
    assert_same(list(rollout.load(tmp_path)), written)


def test_a_dataset_is_never_overwritten(tmp_path):
    store(tmp_path, [numbered(0)])
    for resume, message in ((False, "already holds a dataset"), (True, "dataset.json")):
        before = files_of(tmp_path)
        with pytest.raises(DatasetError, match=message):
            Writer(tmp_path, resume=resume)
        assert files_of(tmp_path) == before
        (tmp_path / "dataset.json").unlink(missing_ok=True)


@pytest.mark.parametrize("resume", [False, True])
def test_one_of_several_racing_writers_wins(tmp_path, resume):
    barrier = threading.Barrier(8)

    def enter(_):
        barrier.wait()
        try:
            return Writer(tmp_path / "new", resume=resume)
        except DatasetError:
            return None

    with ThreadPoolExecutor(8) as threads:
        (winner,) = filter(None, threads.map(enter, range(8)))
    with winner:
        winner.write(numbered(0), *SPACES)
    assert (winner.run_number, intact(tmp_path / "new")) == (0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 2}, "seed: expected 1, found 2"),
        ({"env": {"id": "B"}}, 'env.id: expected "A", found "B"'),
        ({"pool": {}}, "pool.num_envs: expected 4, found no such key"),
        ({"policy": {"kwargs": {"k": None}}}, "policy.kwargs.k: expected no such key, found null"),
    ],
)
def test_resume_names_the_key_that_differs(tmp_path, change, message):
    store(tmp_path, [numbered(0)], CONFIG)
    before = files_of(tmp_path)
    with pytest.raises(DatasetError, match=message):
        Writer(tmp_path, CONFIG | change, resume=True)
    assert files_of(tmp_path) == before


def test_resume_allows_what_does_not_change_the_data(tmp_path):
    first = CONFIG | {"policy": {"kwargs": {"limit": float("nan"), "shape": (1, 2)}}}
    later = first | {"pool": {"num_envs": 4}, "collect": {"total_steps": 9}, "output": {"path": ""}}
    store(tmp_path / "a é", [numbered(0)], first)
    moved = (tmp_path / "a é").rename(tmp_path / "b")
    with Writer(moved, later, resume=True) as writer:
        assert (writer.run_number, writer.rows) == (1, 3)
        with pytest.raises(DatasetError, match=r"action_space\.n: expected 3, found 4"):
            writer.write(numbered(1), SPACES[0], spaces.Discrete(4))
    assert store(moved, [numbered(1)], first, resume=True).run_number == 2
    assert_same(rollout.load(moved).configs, [first, later, first])


def test_a_first_run_that_fails_before_writing_can_be_tried_again(tmp_path):
    with pytest.raises(KeyError), Writer(tmp_path, {"env": "typo"}):
        raise KeyError
    assert store(tmp_path, [numbered(0)], CONFIG).run_number == 0
    with pytest.raises(KeyError), Writer(tmp_path, CONFIG, resume=True):
        raise KeyError
    assert intact(tmp_path) == 1


def test_bad_input_is_refused_and_the_writer_goes_on(tmp_path):
    by_role = [{"a": space} for space in SPACES]
    with Writer(tmp_path) as writer:
        writer.write(numbered(0), *SPACES)
        for arguments, message in [
            (([1], *SPACES), "expected a Rollout or a dict"),
            (({"a": numbered(1)}, *SPACES), "expected spaces for the roles"),
            (({"a": numbered(1)}, *by_role), "expected a Rollout without roles"),
            ((numbered(1), "Box", None), "different observation_space"),
            ((numbered(1, extras={"v": np.ones(2)}), *SPACES), r"extras\['v'\]: expected 3 rows"),
        ]:
            with pytest.raises((TypeError, rollout.RolloutError), match=message):
                writer.write(*arguments)
        writer.write(numbered(1), *SPACES)
    with pytest.raises(DatasetError, match="is closed"):
        writer.write(numbered(2), *SPACES)
    assert intact(tmp_path) == 2
    with pytest.raises(DatasetError, match="cannot write a dataset in"):
        Writer(tmp_path / "dataset.json")
    with pytest.raises(DatasetError, match="expected a dataset in"):
        rollout.load(tmp_path / "steps")


def test_any_changed_byte_is_found_and_its_file_named(tmp_path):
    written = [numbered(0), numbered(1)]
    store(tmp_path, written)
    places = random.Random(0)
    for name, original in files_of(tmp_path).items():
        for at in places.sample(range(len(original)), min(len(original), 60)):
            changed = bytearray(original)
            changed[at] ^= 1 << places.randrange(8)
            Path(name).write_bytes(changed)
            try:
                dataset = rollout.load(tmp_path)
                assert [damage.path for damage in dataset.verify()] == [Path(name)]
                assert_same(list(dataset), written)  # it was in a footer, which we do not read
            except DatasetError as error:
                assert name in str(error)
        Path(name).write_bytes(original)


@pytest.mark.parametrize("folder", ["steps", "tails", "episodes", "index"])
@pytest.mark.parametrize("problem", ["is missing", "expected .* bytes, found 9"])
def test_a_lost_file_is_named_at_once_and_the_rest_can_be_read(tmp_path, folder, problem):
    for number in range(3):
        store(tmp_path, [numbered(number)], resume=True)
    (path,) = tmp_path.glob(f"{folder}/000001*")
    path.unlink() if problem == "is missing" else os.truncate(path, 9)
    for opening in (rollout.load, lambda path: Writer(path, resume=True)):
        with pytest.raises(DamagedFile, match=problem) as caught:
            opening(tmp_path)
        assert caught.value.path == path
    with pytest.warns(DatasetWarning, match=path.name):
        found = list(rollout.load(tmp_path, skip_damaged=True))
    assert_same(found, [numbered(0), numbered(2)])


def test_a_newer_version_is_refused(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"format": "rollout-dataset", "version": 3}))
    for opening in (rollout.load, lambda path: Writer(path, resume=True)):
        with pytest.raises(DatasetError, match=r"1 to 2, found .* version 3; upgrade rollout"):
            opening(tmp_path)


def test_a_dataset_deleted_under_its_writer_is_an_error(tmp_path):
    with pytest.raises(DatasetError, match="No such file"), Writer(tmp_path / "d") as writer:
        writer.write(numbered(0), *SPACES)
        while not len(rollout.load(tmp_path / "d")):
            time.sleep(0.05)
        shutil.rmtree(tmp_path / "d")
        writer.write(numbered(1), *SPACES)
