"""`run`: the loop that a config describes."""

import math
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from rollout.errors import AbsentInfo, ConfigError, RolloutError
from rollout.interrupts import Deferral
from rollout.runs.chunks import Chunks, by_role
from rollout.runs.config import Config, RunSeed
from rollout.runs.summary import Status, Summary, Tally

REFRESH_SECONDS = 0.5
PATIENCE_SECONDS = 3.0  # for the steps in flight, once a run has been stopped

Watch = Callable[[Summary], object]


def run(config: Config, *, resume: bool = False, watch: Watch | None = None) -> Summary:
    """Collect or evaluate as `config` says; see docs/command-line.md.

    `watch` gets a summary about every half second, and a last one however collection ends.
    Ctrl-C, SIGTERM (as `SystemExit`) and errors are raised once everything collected is stored.
    """
    if resume and config.output is None:
        raise ConfigError("there is nothing to resume without output.path")
    with exit_on_sigterm(), ExitStack() as dataset:
        writer = None
        if config.output is not None:
            from rollout.dataset import Writer

            writer = dataset.enter_context(Writer(config.output.folder, config.as_dict(), resume))
        return _Run(config, writer, dataset.close, watch or (lambda _: None)).perform()


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, unless the program handles it itself."""
    ours = _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _Run:
    def __init__(
        self, config: Config, writer: Any, close_writer: Callable[[], None], watch: Watch
    ) -> None:
        self._config = config
        self._writer = writer
        self._close_writer = close_writer
        self._watch = watch
        seed = secrets.randbits(48) if config.seed is None else config.seed
        earlier, run_number = (writer.rows, writer.run_number) if writer else (0, 0)
        self._seed: RunSeed = seed
        if run_number:
            self._seed = np.random.SeedSequence(seed, spawn_key=[run_number])
        self._wanted = (config.collect.total_steps or 0) - earlier
        self._tally = Tally(config, seed, earlier)
        self._report_at = 0.0

    def perform(self) -> Summary:
        if self._wanted <= 0 and not self._config.collect.episodes:
            return self._report("finished")
        with self._open() as (self._pool, self._collector):
            try:
                self._tick()
                with Deferral() as signals:
                    try:
                        self._evaluate(signals) if self._wanted <= 0 else self._collect(signals)
                    finally:
                        self._close_writer()  # before the envs, which may be slow to close
                self._tally.read(self._pool)
            except BaseException as error:
                self._report("failed" if isinstance(error, Exception) else "interrupted")
                raise
            return self._report("finished")

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        """What has the spaces and stats, and what collects."""
        config = self._config
        if config.cluster is not None:
            from rollout.ray import from_config

            with from_config(config, self._seed) as cluster:
                yield cluster, cluster
        else:
            with config.build_pool(self._seed) as pool:
                yield pool, config.build_collector(pool, config.build_policy(pool, self._seed))

    def _evaluate(self, signals: Deferral) -> None:
        def note(so_far: Any) -> None:
            self._tally.set_evaluation(so_far)
            self._tick()

        with _letting_through(signals):
            note(self._collector.evaluate(self._config.collect.episodes, watch=note))

    def _collect(self, signals: Deferral) -> None:
        chunks = Chunks(REFRESH_SECONDS, self._config.ordered)
        while (missing := self._wanted - self._tally.steps) > 0:
            steps = min(chunks.steps, math.ceil(missing / chunks.rows_per_step))
            began = time.monotonic()
            try:
                with _letting_through(signals):
                    data = self._collector.collect(steps=steps)
            except BaseException as error:
                self._store(self._rescue(signals))
                if isinstance(error, AbsentInfo):
                    raise ConfigError(f"collect.info_keys: {error.args[0]}") from None
                raise
            chunks.learn(data, steps, time.monotonic() - began)
            self._store(_up_to(data, missing))
            del data  # or two chunks would be held while the next fills
            self._tick()

    def _rescue(self, signals: Deferral) -> Any:
        """The rows of a chunk that was cut short, even if an env hangs or the pool has failed."""
        with (
            suppress(RolloutError, KeyboardInterrupt, SystemExit),
            _letting_through(signals),
            _stopped_after(PATIENCE_SECONDS),
        ):
            return self._collector.flush()
        with suppress(RolloutError):
            self._pool.close()  # so that it waits for nothing more
        return self._collector.flush()

    def _store(self, data: Any) -> None:
        if self._writer is not None and any(by_role(data).values()):
            began = time.monotonic()
            self._writer.write(data, self._pool.observation_space, self._pool.action_space)
            self._tally.writer_seconds += time.monotonic() - began
        self._tally.add_rollout(data)

    def _tick(self) -> None:
        # A little early, so that a chunk which is just short of its time still reports.
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + 0.7 * REFRESH_SECONDS
            self._tally.read(self._pool)
            self._report("running")

    def _report(self, status: Status) -> Summary:
        stored = 0 if self._writer is None else self._writer.rows
        summary = self._tally.summary(status, stored)
        self._watch(summary)
        return summary


def _up_to(data: Any, rows: int) -> Any:
    """The fewest whole steps that hold `rows`. Where agents come and go, a chunk can overshoot."""
    parts = by_role(data)
    if sum(map(len, parts.values())) <= rows:
        return data
    clock = np.sort(np.concatenate([part.t for part in parts.values()]))
    if clock[rows - 1] == clock[-1]:
        return data
    kept = {role: part[part.t <= clock[rows - 1]] for role, part in parts.items()}
    return kept if isinstance(data, dict) else kept[None]


@contextmanager
def _letting_through(signals: Deferral) -> Iterator[None]:
    try:
        signals.open = True
        signals.check()
        yield
    finally:
        signals.open = False


@contextmanager
def _stopped_after(seconds: float) -> Iterator[None]:
    """End the block by SIGTERM, if it lasts that long."""
    main = threading.get_ident()
    timer = threading.Timer(seconds, signal.pthread_kill, [main, signal.SIGTERM])
    if _on_main_thread() and callable(signal.getsignal(signal.SIGTERM)):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _exit(number: int, _: object) -> None:
    raise SystemExit(128 + number)
