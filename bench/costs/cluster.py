"""Measure `rollout.ray` on one machine: `python -m bench.costs.cluster {scaling,overhead,traffic}`.

It restarts itself in a network namespace, where Ray reaches nothing but loopback.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import cyclopts
import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster

import rollout
import rollout.ray
from bench.compare.spec import CPUS
from bench.envs import Null
from tests.support.namespaces import is_isolated, isolated

CARTPOLES: dict[str, Any] = {"num_envs": 64, "num_workers": CPUS, "seed": 0}

app = cyclopts.App(help=__doc__)


class Sleeping(Null):
    def step(self, action: int) -> tuple:
        time.sleep(0.010)
        return super().step(action)


def coin(batch: rollout.Batch) -> np.ndarray:
    return np.random.random(len(batch)) < 0.5


class Local(rollout.Collector):
    def __init__(self) -> None:
        super().__init__(rollout.Pool("CartPole-v1", **CARTPOLES), coin)


class BareActor:
    """A local collector inside a plain Ray actor, so that only Ray's own cost is added."""

    def __init__(self) -> None:
        self.actor = ray.remote(Local).options(num_cpus=0).remote()

    def collect(self, steps: int) -> rollout.Rollout:
        return ray.get(self.actor.collect.remote(steps=steps))

    def flush(self) -> list:
        return []


def race(collectors: dict[str, Any], steps: int, rounds: int, seconds: float) -> None:
    """Print each one's median rate over interleaved rounds, and its ratio to the first's."""
    rates: dict[str, list[float]] = {name: [] for name in collectors}
    for collector in collectors.values():
        collector.collect(steps=steps)
        collector.flush()
    for turn in range(rounds):
        for name in list(collectors)[:: -1 if turn % 2 else 1]:
            rows, start = 0, time.perf_counter()
            while time.perf_counter() - start < seconds:
                rows += len(collectors[name].collect(steps=steps))
            rows += len(collectors[name].flush())  # so that none works on in another's turn
            rates[name].append(rows / (time.perf_counter() - start))
    base = median(next(iter(rates.values())))
    for name, each in rates.items():
        spread = f"{min(each):,.0f} to {max(each):,.0f}"
        print(f"{name}: {median(each):,.0f} steps/s ({spread}), {median(each) / base:.2f}x")


@app.command
def scaling(rounds: int = 3, seconds: float = 1.0) -> None:
    """Four actors against one, each with 8 workers whose envs sleep 10 ms a step."""
    make = partial(rollout.ray.Collector, Sleeping, coin, cpus_per_actor=8, seed=0)
    with make(actors=1) as one, make(actors=4) as four:
        race({"1 actor": one, "4 actors": four}, 128, rounds, seconds)


@app.command
def overhead(steps: int = 128, rounds: int = 7, seconds: float = 1.0) -> None:
    """One actor against a local Collector, on 64 CartPoles with a worker per core."""
    make = partial(rollout.ray.Collector, "CartPole-v1", coin, actors=1, **CARTPOLES)
    local = Local()
    with local.pool, make() as actor, make(lag=1) as ahead:
        remote = {"1 actor": actor, "1 actor, lag=1": ahead, "a bare Ray actor": BareActor()}
        race({"local": local, **remote}, steps, rounds, seconds)


@app.command
def traffic(seconds: float = 3.0) -> None:
    """Bytes on the wire and the driver's CPU time per step, with 4 actors on a second node."""
    workloads = {
        "cartpole": ("CartPole-v1", 64),
        "image": (partial(Null, (4, 84, 84), np.uint8), 4),
    }
    with ExitStack() as stack:
        store = {"object_store_memory": 2**30}
        head = {"num_cpus": 0, "include_dashboard": False, **store}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        stack.callback(cluster.shutdown)
        cluster.add_node(num_cpus=4, **store)
        stack.enter_context(ray.init(cluster.address))
        for name, (env, num_envs) in workloads.items():
            with rollout.ray.Collector(env, coin, actors=4, num_envs=num_envs, seed=0) as collector:
                for _ in range(5):
                    collector.collect(steps=128)
                rows, start = 0, time.perf_counter()
                sent, cpu = psutil.net_io_counters().bytes_sent, time.process_time()
                while time.perf_counter() - start < seconds:
                    rows += len(collector.collect(steps=128))
                cpu = (time.process_time() - cpu) / rows
                sent = (psutil.net_io_counters().bytes_sent - sent) / rows
            print(
                f"{name}: {sent:,.0f} bytes and {cpu * 1e6:.2f} us of the driver per step; so one "
                f"core saturates at {1 / cpu:,.0f} steps/s, and 10 Gbit/s at {1.25e9 / sent:,.0f}"
            )


if __name__ == "__main__":
    if is_isolated():
        app()
    else:
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, "-m", "bench.costs.cluster", *sys.argv[1:]]
            sys.exit(subprocess.call(isolated(command, Path(home))))
