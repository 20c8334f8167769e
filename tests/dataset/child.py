"""Writers for tests to run in a process of their own: `python -m tests.dataset.child NAME PATH`."""

import itertools
import os
import resource
import signal
import sys
import time

import rollout
from rollout.dataset import DatasetError, Writer, store, writer
from tests.support.rollouts import SPACES, numbered


def write_on(output, count=None, pause=0.0, **shape):
    rows = shape.get("rows", 3)
    for number in itertools.islice(itertools.count(output.rows // rows), count):
        output.write(numbered(number, **shape), *SPACES)
        time.sleep(pause)


def forks(path):
    """For each line read, a writer that tells its pid and goes on until it is killed."""
    writer.COMMIT_SECONDS, store.PART_SECONDS = 0.005, 0.03  # so that kills land in those steps
    for _ in sys.stdin:
        if not (pid := os.fork()):
            print(os.getpid(), flush=True)
            write_on(Writer(path, resume=True), width=3000)
        print(os.waitpid(pid, 0)[1], flush=True)


def every_step(path):
    """Die before the first call that changes the disk, in another folder before the second..."""
    store.PART_BYTES, writer.COMMIT_SECONDS = 6000, 0.0
    for fatal in itertools.count():
        if not (pid := os.fork()):
            calls = itertools.count()

            def die(event, _, calls=calls, fatal=fatal):
                if event in ("open", "os.rename", "os.truncate") and next(calls) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(die)
            with Writer(f"{path}/{fatal}") as output:
                write_on(output, 3)
            os._exit(0)
        if os.waitpid(pid, 0)[1] != signal.SIGKILL:
            return


def idle(path):
    """With a fork that lives until the input ends."""
    write_on(Writer(path), 5)
    if not os.fork():
        print(flush=True)
    sys.stdin.read()


def forgetful(path):
    write_on(Writer(path), 5)


def fill(path):
    try:
        with Writer(path, resume=True) as output:
            write_on(output, width=20_000)
    except DatasetError as error:
        print(output.rows, error)


def memory(path):
    """The peak in kB after some writes and after ten times as many, then after reading them."""
    data = numbered(1, rows=1000, obs=numbered(1, width=4000).obs[:1].repeat(1000, 0))
    with Writer(path) as output:
        for count in (60, 540):
            for _ in range(count):
                output.write(data, *SPACES)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert sum(map(len, rollout.load(path).episodes())) == 600_000
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
