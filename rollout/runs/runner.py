"""`run`: the loop that a config describes."""

import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from rollout._os.interrupts import Deferral, exit_on_sigterm
from rollout.errors import AbsentInfo, ConfigError, RolloutError
from rollout.runs.chunks import Chunks, by_role, rows_of
from rollout.runs.config import Config, RunSeed
from rollout.runs.output import Output
from rollout.runs.summary import Status, Summary, Totals

REFRESH_SECONDS = 0.5
FLUSH_SECONDS = 3.0  # for the steps in flight, once a run has been stopped
_SINGLE_STEPS = 16  # more than the open moves of a game, whose rows may all come at once

Watch = Callable[[Summary], object]


def run(config: Config, *, resume: bool = False, watch: Watch | None = None) -> Summary:
    """Collect or evaluate as `config` says; see docs/command-line.md.

    With `resume`, it collects only what the dataset at `output.path` still lacks. `watch` gets a
    summary about every half second, and a last one however collection ends. That one is returned.

    Ctrl-C, SIGTERM (as `SystemExit`) and errors are raised once everything collected is stored:
    `ConfigError`, `DatasetError`, and those of `Collector.collect`.
    """
    if resume and config.output is None:
        raise ConfigError("there is nothing to resume without output.path")
    with exit_on_sigterm(), Output(config, resume) as output:
        return _Run(config, output, watch or (lambda _: None)).perform()


class _Run:
    def __init__(self, config: Config, output: Output, watch: Watch) -> None:
        self._config = config
        self._output = output
        self._watch = watch
        seed = secrets.randbits(48) if config.seed is None else config.seed
        self._seed: RunSeed = seed
        if output.run_number:
            self._seed = np.random.SeedSequence(seed, spawn_key=[output.run_number])
        self._wanted = (config.collect.total_steps or 0) - output.rows
        self._totals = Totals(config, seed, output.rows)
        self._report_at = 0.0

    def perform(self) -> Summary:
        evaluating = self._config.collect.episodes is not None
        if self._wanted <= 0 and not evaluating:
            return self._report("finished")
        with _started(self._config, self._seed) as (self._pool, self._collector):
            try:
                self._tick()
                # The dataset is closed before the envs, which may be slow about it.
                with Deferral() as signals, self._output:
                    if evaluating:
                        self._evaluate(signals)
                    else:
                        self._collect(signals)
                self._totals.read(self._pool, self._output.seconds)
            except BaseException as error:
                self._report("failed" if isinstance(error, Exception) else "interrupted")
                raise
            return self._report("finished")

    def _evaluate(self, signals: Deferral) -> None:
        def note(so_far: Any) -> None:
            self._totals.set_evaluation(so_far)
            self._tick()

        with signals.letting_through():
            note(self._collector.evaluate(self._config.collect.episodes, watch=note))

    def _collect(self, signals: Deferral) -> None:
        cluster = self._config.cluster
        chunks = Chunks(REFRESH_SECONDS, self._config.ordered, cluster.actors if cluster else 1)
        in_turns = False
        while (missing := self._wanted - self._totals.steps) > 0:
            steps = min(chunks.steps, math.ceil(missing / chunks.rows_per_step))
            if in_turns:  # a chunk cannot be cut without cutting games, so the last steps go singly
                ahead = int(missing / max(chunks.rows_per_step, self._pool.num_envs))
                steps = max(1, min(steps, (ahead - _SINGLE_STEPS) // 2))
            began = time.monotonic()
            try:
                with signals.letting_through():
                    data = self._collector.collect(steps=steps)
            except BaseException as error:
                self._store(self._flush_chunk(signals))
                if isinstance(error, AbsentInfo):
                    raise ConfigError(f"collect.info_keys: {error.args[0]}") from None
                raise
            chunks.learn(data, steps, time.monotonic() - began)
            in_turns = in_turns or any(part.moves for part in by_role(data).values())
            self._store(data if in_turns else _up_to(data, missing))
            del data  # or two chunks would be held while the next fills
            self._tick()

    def _flush_chunk(self, signals: Deferral) -> Any:
        """The rows of a chunk that was cut short, even if an env hangs or the pool has failed."""
        deadline = time.monotonic() + FLUSH_SECONDS

        def heed() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        self._collector.heed = heed
        failures = RolloutError, TimeoutError, KeyboardInterrupt, SystemExit
        with suppress(*failures), signals.letting_through():
            return self._collector.flush()
        with suppress(*failures):
            self._pool.close()  # so that it waits for nothing more
        return self._collector.flush()

    def _store(self, data: Any) -> None:
        pool = self._pool
        self._output.add(data, pool.observation_space, pool.action_space, pool.state_space)
        self._totals.add_rollout(data)

    def _tick(self) -> None:
        # A little early, so that a chunk which is just short of its time still reports.
        if time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + 0.7 * REFRESH_SECONDS
            self._totals.read(self._pool, self._output.seconds)
            self._report("running")

    def _report(self, status: Status) -> Summary:
        summary = self._totals.summary(status, self._output.rows)
        self._watch(summary)
        return summary


@contextmanager
def _started(config: Config, seed: RunSeed) -> Iterator[tuple[Any, Any]]:
    """What has the spaces and stats, and what collects."""
    if config.cluster is not None:
        from rollout.runs.cluster import build_cluster

        with build_cluster(config, config.cluster, seed) as cluster:
            yield cluster, cluster
    else:
        with config.build_pool(seed) as pool:
            collector = config.build_collector(pool, config.build_policy(pool, seed))
            if config.collect.total_steps:  # an evaluation makes its own resets
                pool.wait()  # the first resets are part of starting
            yield pool, collector


def _up_to(data: Any, rows: int) -> Any:
    """The fewest whole steps that hold `rows`. Where agents come and go, a chunk can overshoot."""
    if rows_of(data) <= rows:
        return data
    parts = by_role(data)
    clock = np.sort(np.concatenate([part.t for part in parts.values()]))
    if clock[rows - 1] == clock[-1]:
        return data
    kept = {role: part[part.t <= clock[rows - 1]] for role, part in parts.items()}
    return kept if isinstance(data, dict) else kept[None]
