"""Forks the caller, and cuts the copy loose from what stays the caller's own.

The copy keeps the script's modules and objects. It gives up the caller's exit handlers, child
processes, thread pools, pipes and connections, and what the caller has yet to write.
"""

import atexit
import contextlib
import importlib
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from threadpoolctl import ThreadpoolController

from rollout._os import descriptors, environment, heap, open_files
from rollout._os.backend import processes
from rollout._os.system import flush_c_streams, unbuffer_c_stdout

_OMP_PAUSE_SOFT = 1
_LOCK_SECONDS = 0.25
_callers_finalizers: list[Any] = []  # dropping them could run a __del__
_open = heap.Finder(open_files.File, Connection)


def fork(main: Callable[[], None], keep: int) -> int:
    """The id of a copy that runs `main`, with the descriptor `keep` as it is."""
    found = _open.instances()
    writers = open_files.plain_writers(found)
    shared = {end.fileno() for end in found if isinstance(end, Connection) and not end.closed}
    threaded = threading.active_count() > 1
    open_files.flush(writers)
    flush_c_streams()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of threads, which every notebook has
        pools = ThreadpoolController()
        _end_openmp_threads(pools)
        pid = os.fork()
    if pid:
        return pid
    try:
        if threaded:
            _exit_if_generators_are_locked()
        _forget_duties()
        _hide_unguarded_script()
        open_files.inherit(writers)
        descriptors.let_go({keep} | shared | _streams_and_trackers())
        processes.protect_inherited_memory()
        _become_like_a_clean_interpreter(pools)
        main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # never back into the script


def _end_openmp_threads(pools: ThreadpoolController) -> None:
    """GNU's would be waited for in the copy, where they do not exist. They come back on demand."""
    for pool in pools.select(prefix="libgomp").lib_controllers:
        if hasattr(pool.dynlib, "omp_pause_resource_all"):  # since GCC 9
            pool.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _exit_if_generators_are_locked() -> None:
    """As they stay for good if another thread was drawing from one. The caller then tries again."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, _LOCK_SECONDS)
    if "numpy.random" in sys.modules:
        with sys.modules["numpy.random"].get_bit_generator().lock:
            pass
    if "torch" in sys.modules:
        sys.modules["torch"].get_rng_state()
    signal.setitimer(signal.ITIMER_REAL, 0)


def _hide_unguarded_script() -> None:
    """Or a process that an env spawns with multiprocessing would run it again."""
    script = sys.modules["__main__"]
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(script)]
    if frames and not any("__main__" in frame.f_code.co_consts for frame in frames):

        def forward(name: str) -> Any:
            if name == "__file__":
                raise AttributeError(name)
            return getattr(script, name)

        sys.modules["__main__"] = ModuleType("__main__")
        vars(sys.modules["__main__"])["__getattr__"] = forward


def _forget_duties() -> None:
    """None of this has a public interface. multiprocessing does most of it for its own children."""
    finalize: Any = weakref.finalize
    util: Any = multiprocessing.util
    atexit._clear()
    atexit.register(util._exit_function)
    _callers_finalizers.append(finalize._registry)
    finalize._registry, finalize._registered_with_atexit = {}, False
    # Imports that other threads had begun will never end.
    importlib._bootstrap._module_locks.clear()  # type: ignore[attr-defined]
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    multiprocessing.current_process().daemon = False  # envs may start processes
    if module := sys.modules.get("multiprocessing.forkserver"):
        module._forkserver.__init__()
    util._finalizer_registry.clear()
    # Executors join these threads at exit, and this very one may be among them.
    for kind, threads in ("thread", "_threads_queues"), ("process", "_threads_wakeups"):
        if module := sys.modules.get(f"concurrent.futures.{kind}"):
            getattr(module, threads).clear()


def enter_worker() -> None:
    """What each worker needs for itself, of the things that it has inherited."""
    descriptors.separate_positions()
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]


def _streams_and_trackers() -> set[int]:
    kept = {0, 1, 2}
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it has no descriptor
            kept.add(stream.fileno())
    if module := sys.modules.get("multiprocessing.resource_tracker"):
        kept.add(module._resource_tracker._fd)  # a second one would unlink the script's memory
    return kept


def _become_like_a_clean_interpreter(pools: ThreadpoolController) -> None:
    wanted = environment.for_workers()
    for pool in pools.lib_controllers:
        name = "OMP" if pool.user_api == "openmp" else pool.internal_api.upper()
        if f"{name}_NUM_THREADS" not in os.environ:
            pool.set_num_threads(1)
    if "torch" in sys.modules and "OMP_NUM_THREADS" not in os.environ:
        sys.modules["torch"].set_num_threads(1)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)
    sys.stdin = open(os.devnull)  # noqa: SIM115
    os.dup2(sys.stdin.fileno(), 0)
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.reconfigure(line_buffering=True)
    unbuffer_c_stdout()
