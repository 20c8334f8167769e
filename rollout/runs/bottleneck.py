"""Where a run's time goes, and which setting would help."""

from typing import Any

import msgspec

from rollout._os.cpus import usable_cpus
from rollout.runs.config import Config
from rollout.runs.machine import contention

_BUSY = 0.7  # the share of time from which a part counts as the limit
_CONTENDED = 0.3  # sharing each CPU with one other program makes both shares 0.5


class Load(msgspec.Struct, frozen=True):
    """Averages over some stretch of time. The shares are of the wall clock, from 0 to 1."""

    batch_size: float = 0
    workers_busy: float = 0
    busiest_worker: float = 0
    workers_cpu: float = 0  # a worker that is busy but uses no CPU waits for something
    policy_busy: float = 0  # all that happens between batches: the policy, and keeping its rows
    writer_busy: float = 0  # collection stood still for the dataset
    other_programs: float = 0  # their share of the CPUs that the run may use on this machine
    cpu_queue: float = 0  # a process was ready, but had no CPU; of the one that was so longest

    @classmethod
    def between(cls, before: dict[str, Any], after: dict[str, Any]) -> "Load":
        """From two results of `Pool.stats`, each with `steps`, `writer_seconds` and `machine`."""

        def gain(key: str) -> float:
            return after[key] - before[key]

        def share(seconds: float) -> float:
            return min(max(seconds / gain("seconds"), 0), 1)

        def shares(key: str) -> list[float]:
            pairs = zip(before["workers"], after["workers"], strict=False)
            return [share(new[key] - old[key]) for old, new in pairs] or [0]

        busy, cpu = shares("busy_seconds"), shares("cpu_seconds")
        other_programs, cpu_queue = contention(before["machine"], after["machine"])
        return cls(
            # The pool does not count the rows that wait over from one chunk to the next.
            batch_size=max(gain("rows"), gain("steps")) / max(gain("batches"), 1),
            workers_busy=sum(busy) / len(busy),
            busiest_worker=max(busy),
            workers_cpu=sum(cpu) / len(cpu),
            policy_busy=share(gain("caller_seconds") - gain("writer_seconds")),
            writer_busy=share(gain("writer_seconds")),
            other_programs=other_programs,
            cpu_queue=cpu_queue,
        )


def bottleneck(load: Load, config: Config, num_envs: int, num_workers: int) -> str:
    """One line. The counts are those of the whole run, so of all actors on a cluster."""
    pool, cluster = config.pool, config.cluster
    actors, cpus = (cluster.actors, cluster.cpus) if cluster else (1, usable_cpus())
    envs, workers = num_envs // actors, num_workers // actors
    held = 0 if cluster and cluster.on_ray else load.other_programs
    busy_machine = f"a busy machine: other programs hold {held:.0%} of its CPUs"
    # Envs that sleep for longer than they queue gain from more workers on a busy machine too.
    asleep = load.workers_busy - load.workers_cpu - load.cpu_queue
    if held >= _CONTENDED and load.cpu_queue >= max(_CONTENDED, asleep):
        return busy_machine
    if load.writer_busy > 0.25:
        return "the dataset: put output.path on a faster disk, or shrink the observations"
    if pool.num_workers == 0:
        return "one process does everything: remove pool.num_workers = 0"
    if load.policy_busy > max(load.workers_busy, 0.5):
        if (pool.min_process_steps or workers) < workers:
            return "the policy, on small batches: raise or remove pool.min_process_steps"
        spread = ", or cluster.actors to run it on more CPUs" if cpus > 1 else ""
        return f"the policy: raise pool.num_envs for larger batches{spread}"
    if load.workers_busy >= _BUSY:
        also = "pool.num_envs and " if workers >= envs else ""
        if workers < (free := round(cpus * (1 - held))):
            return f"the envs, with CPUs to spare: raise {also}pool.num_workers to {free}"
        if load.workers_cpu * workers < cpus / 3 and asleep > load.workers_busy / 3:
            return f"the envs, which mostly wait: raise {also}pool.num_workers"
        if workers < cpus:
            return busy_machine
        can_grow = cluster and (cluster.on_ray or cluster.cpus_per_actor)
        more = "raise cluster.actors" if can_grow else "more take a larger machine or Ray"
        return f"the envs, on all {cpus} CPUs: {more}"
    if load.busiest_worker >= _BUSY and envs % workers:
        return f"the worker with most envs: make pool.num_envs a multiple of {workers}"
    if (pool.min_process_steps or 0) > workers:
        return "workers wait for a full batch: lower or remove pool.min_process_steps"
    return "workers and policy wait for each other: raise pool.num_envs"
