"""The soak, through local actors that work ahead: `python -m tests.stress.soak_actors`.

Besides each transition, it checks each row's weights against its version, and a kept setting.
"""

import contextlib
import faulthandler
import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from functools import partial
from operator import methodcaller

import cyclopts
import numpy as np
import psutil

import rollout
from rollout.actors import Collector
from tests.stress.soak import GROWTH_MB, HANG_SECONDS, insist
from tests.stress.soak_env import ACTIONS, ENV_FAULTS, Chain, Ledger, require
from tests.support.memory import memory_in_use

FAULTS = [*ENV_FAULTS, "kill", "stop", "interrupt", "interrupt", *["kill actor"] * 3]
ACTORS, WORKERS, ENVS = 2, 2, 64  # the last two for each actor
STEPS_PER_CALL = 32
WEIGHTS = 20_000


class Policy:
    def __init__(self) -> None:
        self.rng = np.random.default_rng()
        self.set_weights(np.zeros(WEIGHTS))

    def set_weights(self, weights: np.ndarray) -> None:
        self.span = [weights.min(), weights.max()]

    def __call__(self, batch: rollout.Batch) -> rollout.Act:
        rows = len(batch)
        extras = {"span": np.tile(self.span, (rows, 1)), "pid": np.full(rows, os.getpid())}
        return rollout.Act(self.rng.integers(ACTIONS, size=rows), extras)


class Soak:
    def __init__(self, collector: Collector, seed: int) -> None:
        self.collector = collector
        self.ledger = Ledger(collector.num_envs)
        self._plans = np.random.default_rng([seed, 0])
        self._actors: list[int] = []
        self._due = None  # a fault that waits for its moment
        signal.signal(signal.SIGALRM, lambda *_: self._due and self._due())
        self._learn()

    def round(self, fault: str, steps: int) -> None:
        collector, goal = self.collector, self.ledger.steps + steps
        level = collector.version
        collector.set_attr("level", level)
        self._inject(fault, *self._plans.random(2))
        while self.ledger.steps < goal or self._due:
            self._learn()
        if self._plans.random() < 0.3:
            self._add(collector.flush())
        for _ in range(3):  # past the calls that were under way
            self._learn()
        require(np.equal(collector.get_attr("level"), level), "an env lacks a kept setting")

    def _inject(self, fault: str, whom: float, when: float) -> None:
        if fault in ENV_FAULTS:
            arm = methodcaller("arm", fault, 1 + int(when * STEPS_PER_CALL))
            self.collector.apply(arm, int(whom * self.collector.num_envs))
            return
        workers = [worker["pid"] for worker in self.collector.stats()["workers"]]
        pids = self._actors if fault == "kill actor" else workers
        number = signal.SIGSTOP if fault == "stop" else signal.SIGKILL
        strike = partial(self._signal, pids[int(whom * len(pids))], number)
        self._due = self._interrupt if fault == "interrupt" else strike
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + when * 0.03)

    def _signal(self, pid: int, number: int) -> None:
        self._due = None
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process() in (victim := psutil.Process(pid)).parents():
                victim.send_signal(number)

    def _interrupt(self) -> None:
        """Ctrl-C is for the library to survive. In the soak's own code, it tries again soon."""
        frames = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        if Collector.collect.__code__ in frames:
            self._due = None
            signal.raise_signal(signal.SIGINT)
        else:
            signal.setitimer(signal.ITIMER_REAL, 1e-4)

    def _learn(self) -> None:
        collector = self.collector
        data = insist(partial(collector.collect, steps=STEPS_PER_CALL))
        require(np.bincount(data.env_id) == STEPS_PER_CALL, "an env has not made its steps")
        require(collector.version - data.extras["policy_version"] <= 1, "a row lags too far")
        self._add(data)
        self._actors = sorted(set(data.extras["pid"].tolist()))
        collector.set_weights(np.full(WEIGHTS, collector.version + 1.0))

    def _add(self, data: rollout.Rollout) -> None:
        if len(data):
            versions = data.extras["policy_version"][:, None]
            require(data.extras["span"] == versions, "a row's weights are not those of its version")
            # The lives of a killed actor are not truncated, which the ledger allows between calls.
            for pid in dict.fromkeys(data.extras["pid"].tolist()):
                self.ledger.add(data[data.extras["pid"] == pid])


def main(
    steps: int = 100_000_000, faults: int = 1000, seed: int = 0, step_timeout: float = 1.0
) -> None:
    """Run until both `steps` and `faults` are reached, and print the figures as JSON."""
    warnings.simplefilter("ignore", rollout.RestartWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    me, began, megabytes = psutil.Process(), time.monotonic(), []
    plan = np.random.default_rng(seed).permutation(np.resize(FAULTS, faults)).tolist()
    pool = {"num_envs": ENVS, "num_workers": WORKERS, "step_timeout": step_timeout}
    restarts = {"on_failure": "restart", "max_restarts": 2 * faults}
    descriptors = me.num_fds()
    with Collector(Chain, Policy(), actors=ACTORS, lag=1, seed=seed, **pool, **restarts) as actors:
        soak = Soak(actors, seed)
        for done, fault in enumerate(plan):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            soak.round(fault, -((soak.ledger.steps - steps) // (faults - done)))
            megabytes.append(memory_in_use().rss / 1e6)
    faulthandler.cancel_dump_traceback_later()
    require(not me.children() and me.num_fds() == descriptors, "a process or a file is left")
    _, early, _, late = map(np.median, np.array_split(megabytes, 4))
    figures = {
        "steps": soak.ledger.steps,
        "faults": dict(sorted(Counter(plan).items())),
        "restarts": actors.stats()["restarts"],
        "learner_mb": [round(early, 1), round(late, 1)],
        "seconds": round(time.monotonic() - began),
    }
    print(json.dumps(figures))
    require(late - early < GROWTH_MB, "memory has grown")


if __name__ == "__main__":
    cyclopts.run(main)
