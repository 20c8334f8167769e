"""A fork of the caller takes nothing that stays the caller's, and is made only where it is safe."""

import multiprocessing
import os
import socket
import subprocess
import threading
from functools import partial

import numpy as np
import psutil
import pytest

import rollout
from rollout.dataset import Writer
from tests.support.faults import Tracer, wait_for
from tests.support.helpers import failure, is_running, output_of, pids, run

forked = partial(rollout.Pool, start_method="fork")

HOW_WORKERS_START = """
    import rollout
    from tests.support import faults
    faults.mark = iter([])  # which cannot be carried
    with rollout.Pool(faults.Tracer, 1) as pool:
        print("fork" if pool.apply(lambda env: hasattr(faults, "mark"))[0] else "spawn")
"""


@pytest.mark.linux
@pytest.mark.parametrize(
    ("before", "method"),
    [
        ("import cv2, mujoco, polars, pybullet, ray, torch; torch.ones(9**6).sum()", "fork"),
        ("import torch; torch.cuda._initialized = True", "spawn"),
        ("import polars; polars.DataFrame({'a': range(9999)}).group_by('a').len()", "spawn"),
        ("import pybullet; pybullet.connect(pybullet.DIRECT)", "spawn"),
        ("import grpc; channel = grpc.insecure_channel('unix:absent')", "spawn"),
        ("import jax; jax.numpy.ones(2)", "spawn"),
    ],
)
def test_auto_forks_unless_something_is_in_use_that_would_not_survive(before, method):
    assert output_of(f"    {before}{HOW_WORKERS_START}").splitlines()[-1].endswith(method)


def test_what_cannot_be_pickled_works_in_a_fork_and_is_named_otherwise():
    queue = multiprocessing.get_context("fork").Queue()
    queue.put("from home")  # which starts its thread
    assert queue.get() == "from home"

    def make():
        queue.put("built")
        return Tracer()

    with forked(make, 1):
        assert queue.get(timeout=10) == "built"
    failure(TypeError, rollout.Pool, make, 1, start_method="spawn", match="cannot be pickled")
    failure(ValueError, rollout.Pool, make, 1, start_method="clone", match="'fork' or 'spawn'")
    queue.close()


def test_threaded_libraries_work_in_both_processes_with_no_warning():
    source = """
        import threading, time, warnings, cv2, numpy as np, torch, rollout
        from tests.support.faults import Tracer
        def work(_):
            torch.set_num_threads(2)
            weights = torch.ones(500, 500, requires_grad=True)
            (weights @ weights).exp().sum().backward()
            cv2.GaussianBlur(np.ones((900, 900), np.float32), (31, 31), 5)
            return (np.ones((300, 300)) @ np.ones((300, 300)))[0, 0]
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        warnings.simplefilter("error")
        work(None)
        with rollout.Pool(Tracer, 1, start_method="fork") as pool:
            print(*pool.apply(work), work(None))
    """
    assert output_of(source) == "300.0 300.0\n"


def test_the_callers_exit_handlers_and_buffers_stay_its_own(tmp_path):
    source = """
        import atexit, gzip, multiprocessing, os, sys, tempfile, time, rollout
        from tests.support.faults import Tracer
        os.chdir(sys.argv[1])
        atexit.register(print, "exit handler")
        folder = tempfile.TemporaryDirectory()
        log, packed = open("log", "w"), gzip.open("log.gz", "wt")
        log.write("header "), packed.write("mine")
        context = multiprocessing.get_context("fork")
        child = context.Process(target=time.sleep, args=[9], daemon=True)
        child.start()
        with rollout.Pool(lambda: log.write("env ") and Tracer(), 2, start_method="fork"):
            pass
        log.close(), packed.close()
        print(open("log").read(), gzip.open("log.gz").read(), os.path.exists(folder.name))
        print(child.is_alive())
    """
    assert output_of(source, tmp_path) == "header env env  b'mine' True\nTrue\nexit handler\n"


def test_files_and_queues_from_before_a_freeze_work_and_later_cycles_are_still_freed(tmp_path):
    source = """
        import gc, multiprocessing, sys, weakref, rollout
        from tests.support.faults import Tracer
        for _ in range(2):
            log, queue = open(sys.argv[1], "w"), multiprocessing.SimpleQueue()
            gc.freeze()
            cycle = Tracer()
            cycle.itself, alive = cycle, weakref.ref(cycle)
            def make():
                log.write("env "), queue.put("built")
                return Tracer()
            for _ in range(2):
                log.write("mine ")
                rollout.Pool(make, 1, start_method="fork").close()
            del cycle
            log.close(), gc.collect()
            print(open(sys.argv[1]).read(), queue.get(), alive(), gc.get_freeze_count() > 9999)
    """
    assert output_of(source, tmp_path / "log") == "mine env mine env  built None True\n" * 2


def test_a_pool_in_a_worker_shares_a_written_file_that_took_the_number_of_a_read_one(tmp_path):
    def write_in_turns(_):
        with (tmp_path / "log").open("wb", buffering=0) as log:
            os.dup2(log.fileno(), number)
        forked(lambda: os.write(number, b"inner ") and Tracer(), 1).close()
        os.write(number, b"outer")

    with open(__file__) as read:
        number = read.fileno()
        with forked(Tracer, 1) as pool:
            pool.apply(write_in_turns)
    assert (tmp_path / "log").read_text() == "inner outer"


def test_a_thread_that_is_printing_does_not_block_the_workers_prints():
    source = """
        import os, sys, threading, rollout
        from tests.support.faults import Tracer
        sys.stdout = open(os.devnull, "w")
        def chatter():
            while True:
                print("x" * 99999, flush=True)
        threading.Thread(target=chatter, daemon=True).start()
        for _ in range(20):
            with rollout.Pool(Tracer, 1, start_method="fork") as pool:
                pool.apply(lambda env: print("hello", flush=True), wait=False).result(10)
        os._exit(0)
    """
    assert output_of(source) == ""


def test_pipes_ports_and_locks_are_free_once_the_caller_lets_go(tmp_path):
    encoder = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    server = socket.create_server(("127.0.0.1", 0))
    address, writer = server.getsockname(), Writer(tmp_path)
    with forked(Tracer, 1):
        encoder.stdin.close()
        assert encoder.wait(10) == 0
        server.close()
        socket.create_server(address).close()
        writer.close()
        Writer(tmp_path, resume=True).close()


def test_each_worker_reads_an_open_file_from_where_the_caller_was(tmp_path):
    (tmp_path / "levels").write_bytes(b"abcdef")

    def make():
        env = Tracer()
        env.level = file.read(2)
        return env

    with (tmp_path / "levels").open("rb", buffering=0) as file:
        file.read(1)
        with forked(make, 3, num_workers=3) as pool:
            assert pool.get_attr("level") == [b"bc"] * 3
        assert file.read() == b"bcdef"


def test_a_pool_outlives_the_thread_that_built_it():
    pools = []
    thread = threading.Thread(target=lambda: pools.append(forked(Tracer, 1)))
    thread.start(), thread.join()
    with pools[0] as pool:
        pool.add_workers(1)
        run(pool)


def test_the_callers_memory_does_not_count_against_a_worker():
    replay = np.ones(4 * 10**7)
    with forked(Tracer, 1, max_worker_memory=replay.nbytes // 2) as pool:
        run(pool, 5000)
        assert pool.stats()["recycles"] == 0
        assert pool.stats()["workers"][0]["memory_bytes"] < replay.nbytes // 2


@pytest.mark.filterwarnings("ignore::rollout.RestartWarning")
def test_workers_outlive_their_server_and_only_a_replacement_fails(start_method):
    with rollout.Pool(Tracer, 1, on_failure="restart") as pool:
        server = psutil.Process(pids(pool)[0]).parent().parent()
        server.kill()
        wait_for(lambda: not is_running(server))
        failure(rollout.WorkerDied, pool.add_workers, 1, match="forks them has ended")
        run(pool)
        os.kill(pids(pool)[0], 9)
        for _ in range(2):
            failure(rollout.WorkerDied, run, pool, match="forks them has ended")


def test_a_worker_ends_with_its_reaper(start_method):
    with rollout.Pool(Tracer, 1) as pool:
        worker = psutil.Process(pids(pool)[0])
        worker.parent().kill()
        failure(rollout.WorkerDied, run, pool, 10**6, match="SIGKILL")
        wait_for(lambda: not is_running(worker))
