import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import rollout
from rollout.dataset import DatasetError, Writer, lock
from rollout.dataset.lock import Lock
from tests.support.rollouts import SPACES, assert_same, numbered, store

HOLDER = """
import fcntl, pathlib, sys
from rollout.dataset import lock
def flock(*_): raise OSError(38, "Function not implemented")
if "plain" in sys.argv: fcntl.flock = flock
if "remote" in sys.argv: lock._machine = lambda _: "elsewhere"
lock.TOUCH_SECONDS = 0.02
held = lock.Lock(pathlib.Path(sys.argv[1]))
print("held", flush=True)
sys.stdin.read()
"""


@contextmanager
def holder(folder, *traits):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder, *traits], **pipes) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield process
        finally:
            process.kill()


def fail_flock(monkeypatch, number=errno.ENOSYS):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


def refused(folder):
    with pytest.raises(DatasetError, match="another run is writing"):
        Lock(folder)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_one_writer_follows_another(tmp_path, monkeypatch, number):
    fail_flock(monkeypatch, number)
    for run in range(2):
        with Writer(tmp_path, resume=True) as writer:
            writer.write(numbered(run), *SPACES)
            refused(tmp_path)
    assert_same(list(rollout.load(tmp_path)), [numbered(0), numbered(1)])
    assert [path.name for path in tmp_path.glob("*.lock*")] == ["dataset.lock"]


@pytest.mark.parametrize("machine", ["local", "remote"])
@pytest.mark.parametrize(
    ("theirs", "ours"), [("plain", "plain"), ("plain", "flock"), ("flock", "plain")]
)
def test_a_writer_is_in_the_way_until_it_dies(tmp_path, monkeypatch, theirs, ours, machine):
    if ours == "plain":
        fail_flock(monkeypatch)
    with holder(tmp_path, theirs, machine) as process:
        refused(tmp_path)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # it stays a zombie
        monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.1 if machine == "remote" else 1e6)
        Lock(tmp_path).close()
    assert os.listdir(tmp_path) == ["dataset.lock"]


def test_a_suspended_writer_keeps_its_folder_but_not_a_copy(tmp_path, monkeypatch):
    fail_flock(monkeypatch)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.1)
    with holder(tmp_path / "a", "plain") as process:
        process.send_signal(signal.SIGSTOP)
        refused(tmp_path / "a")
        Lock(shutil.copytree(tmp_path / "a", tmp_path / "b")).close()


def test_without_flock_one_of_several_racing_writers_wins(tmp_path, monkeypatch):
    fail_flock(monkeypatch)
    barrier = threading.Barrier(8)

    def enter(_):
        barrier.wait()
        with suppress(DatasetError):
            return Lock(tmp_path)

    with ThreadPoolExecutor(8) as threads:
        for _ in range(30):
            (winner,) = filter(None, threads.map(enter, range(8)))
            winner.close()


def test_a_writer_that_was_taken_for_dead_changes_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # each machine has locks of its own
    monkeypatch.setattr(lock, "FLOCKED_SILENCE_SECONDS", 0)
    monkeypatch.setattr(Lock, "_touch", lambda *_: None)
    sleeper = Writer(tmp_path)
    monkeypatch.setattr(lock, "_machine", lambda _: "elsewhere")
    store(tmp_path, [numbered(1)], resume=True)
    sleeper.write(numbered(2), *SPACES)
    with pytest.raises(DatasetError, match="another run has taken the dataset over"):
        sleeper.close()
    assert_same(list(rollout.load(tmp_path)), [numbered(1)])
    assert rollout.load(tmp_path).verify() == []
