"""Tries counts of actors and workers, and minimums, on a config's own env and policy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollout._os.cpus import usable_cpus
from rollout.runs.chunks import Chunks, rows_of
from rollout.runs.cluster import build_cluster
from rollout.runs.config import Config

_GAIN = 1.05  # a setting must win by this much, since less is noise
_MOST_WORKERS_PER_CPU = 32
_SLICES = 30  # the budget is cut into this many trials
_REPEATS = 2


class Trial(NamedTuple):
    num_envs: int
    num_workers: int
    min_process_steps: int | None  # None for the automatic one
    steps_per_second: float
    actors: int | None = None  # local ones, each of which has that many envs and workers


def tune(config: Config, seconds: float) -> Iterator[Trial]:
    """Trials for about `seconds`, and at least one.

    First worker counts, then minimums. With local actors: their counts, then worker counts.
    """
    tuner = _Tuner(config, seconds)
    if config.cluster and not config.cluster.on_ray:
        yield from tuner.actor_counts()
        yield from tuner.worker_counts()
    else:
        yield from tuner.worker_counts()
        yield from tuner.minimums()


def best(trials: list[Trial]) -> Trial:
    """Of those about as fast as the fastest: the automatic minimum, and the fewest workers."""
    fastest = max(trial.steps_per_second for trial in trials)
    near = [trial for trial in trials if trial.steps_per_second * _GAIN >= fastest]

    def cost(trial: Trial) -> tuple[float, ...]:
        processes = (trial.num_workers + 1) * (trial.actors or 1)
        return bool(trial.min_process_steps), processes, -trial.steps_per_second

    return min(near, key=cost)


def tuned(config: Config, trial: Trial) -> Config:
    pool = replace(
        config.pool,
        num_envs=trial.num_envs,
        num_workers=trial.num_workers,
        min_process_steps=trial.min_process_steps,
    )
    cluster = config.cluster
    if cluster and trial.actors:
        cluster = replace(cluster, actors=trial.actors)
    return replace(config, pool=pool, cluster=cluster)


class _Tuner:
    def __init__(self, config: Config, seconds: float) -> None:
        self._config = config
        self._deadline = time.monotonic() + seconds
        self._slice = seconds / _SLICES
        self._cpus = config.cluster.cpus if config.cluster else usable_cpus()
        self._actors: int | None = None
        self._trials: list[Trial] = []
        self._cost_per_worker = 0.0  # seconds that the last pool took to start and warm up

    def actor_counts(self) -> Iterator[Trial]:
        """The config's, then 1, 2, 4 and so on up to the CPUs. The envs in all stay the same."""
        config, cluster = self._config, self._config.cluster
        assert cluster is not None
        envs = (config.pool.num_envs or cluster.cpus) * cluster.actors

        def choose(actors: int) -> None:
            self._actors, self._cpus = actors, replace(cluster, actors=actors).cpus
            self._config = replace(config, pool=replace(config.pool, num_envs=envs // actors))

        cpus = usable_cpus()
        powers = (1 << power for power in range(cpus.bit_length()))
        for actors in dict.fromkeys([cluster.actors, *powers, cpus]):
            if not envs % actors:
                choose(actors)
                yield from self._try(min(self._cpus, envs // actors), [None])
        choose(best(self._trials).actors or 1)

    def worker_counts(self) -> Iterator[Trial]:
        """From one worker per CPU, double while that pays. If it never does, go down."""
        most = min(self._config.pool.num_envs or 2**20, _MOST_WORKERS_PER_CPU * self._cpus)
        start = min(self._cpus, most)
        if not self._trials:
            yield from self._try(start, [None])
        upwards = sorted({min(start << power, most) for power in range(1, 6)} - {start})
        downwards = sorted({start - 1, *(start >> p for p in range(1, 6))} - {0}, reverse=True)
        for counts in (upwards, downwards):
            for workers in counts:
                yield from self._try(workers, [None])
                if best(self._trials).num_workers != workers:
                    break
            if best(self._trials).num_workers != start:
                return

    def minimums(self) -> Iterator[Trial]:
        leader = best(self._trials)
        groups = min(2 * leader.num_workers, leader.num_envs)
        fixed = sorted({1, *(max(1, groups * quarters // 4) for quarters in (1, 2, 3, 4))})
        if groups > 1:  # the automatic one again, so that all are compared on one pool
            yield from self._try(leader.num_workers, [None, *fixed])

    def _try(self, workers: int, minimums: list[int | None]) -> Iterator[Trial]:
        began = time.monotonic()
        measurements = _REPEATS * len(minimums)
        starting = self._cost_per_worker * max(workers, self._cpus)
        share = min(self._slice, (self._deadline - began - starting) / measurements)
        if self._trials and share < self._slice / 4:
            return
        trial = Trial(self._config.pool.num_envs or workers, workers, None, 0, self._actors)
        with _collector(tuned(self._config, trial), trial) as collector:
            chunks = Chunks(share / 2, self._config.ordered, self._actors or 1)
            _speed(collector, chunks, share / 2)  # past the resets and first calls
            self._cost_per_worker = (time.monotonic() - began) / max(workers, self._cpus)
            speeds: dict[int | None, list[float]] = {minimum: [] for minimum in minimums}
            for minimum in minimums * _REPEATS:  # in turns, so that a busy moment hits them all
                if not self._actors:
                    collector.pool.min_process_steps = minimum
                speeds[minimum].append(_speed(collector, chunks, share))
                if time.monotonic() > self._deadline:
                    break
        for minimum, found in speeds.items():
            if found:
                self._trials.append(Trial(*trial[:2], minimum, fmean(found), self._actors))
                yield self._trials[-1]


@contextmanager
def _collector(config: Config, trial: Trial) -> Iterator[Any]:
    if config.cluster and trial.actors:
        with build_cluster(config, config.cluster, config.seed) as actors:
            yield actors
    else:
        with config.build_pool() as pool:
            yield config.build_collector(pool, config.build_policy(pool))


def _speed(collector: Any, chunks: Chunks, seconds: float) -> float:
    rows, start = 0, time.monotonic()
    while True:
        steps, began = chunks.steps, time.monotonic()
        data = collector.collect(steps=steps)
        now = time.monotonic()
        chunks.learn(data, steps, now - began)
        rows += rows_of(data)
        if now - start + (now - began) / 2 >= seconds:
            return rows / (now - start)
