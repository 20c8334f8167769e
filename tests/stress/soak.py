"""Injects faults into one long run, and checks every transition: `python -m tests.stress.soak`.

Each round has one fault and an equal share of the steps, through either `Pool` or `Collector`.
The seed fixes the faults and their delays; where they land depends on timing.
"""

import contextlib
import faulthandler
import json
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import cyclopts
import numpy as np
import psutil

import rollout
from tests.stress.soak_env import (
    ACTIONS,
    CELLS,
    COUNT,
    ENV_FAULTS,
    INSTANCE,
    Chain,
    Framed,
    Ledger,
    Transitions,
    cells_of,
    require,
)
from tests.support.memory import block_megabytes, memory_in_use

FAULTS = [*ENV_FAULTS, "kill", "stop", "interrupt", "interrupt", "interrupt", "add", "remove"]
ENVS_PER_WORKER = 64
WORKERS = range(2, 5)
HANG_SECONDS = 120  # for one round
GROWTH_MB = 20  # from the second quarter of the run to the last
MOST_BLOCK_MB = 600  # for rounds of 10,000 frames
INTERRUPTIBLE = {
    method.__code__ for method in (rollout.Pool.recv, rollout.Pool.send, rollout.Collector.collect)
}


class Soak:
    def __init__(self, pool: rollout.Pool, seed: int, most_envs: int) -> None:
        self.pool = pool
        self.ledger = Ledger(most_envs)
        self.injected: Counter[str] = Counter()
        self._plans = np.random.default_rng([seed, 0])
        self._actions = np.random.default_rng([seed, 1])
        self._collector = rollout.Collector(pool, self._policy)
        self._obs = np.zeros((most_envs, CELLS), np.int64)  # by env, of its step in flight
        self._action = np.zeros(most_envs, np.int64)
        self._due: Callable[[], None] | None = None  # a fault that waits for its moment
        signal.signal(signal.SIGALRM, lambda *_: self._due and self._due())
        signal.signal(signal.SIGINT, self._on_interrupt)

    def round(self, fault: str, steps: int) -> None:
        per_env = max(2, steps // self.pool.num_envs)
        run = self._plans.choice([self._by_hand, self._by_steps, self._by_total])
        self._inject(fault, per_env, *self._plans.random(2))
        run(per_env)
        while self._due is not None:
            run(2)
        self._audit()

    def _inject(self, fault: str, per_env: int, whom: float, when: float) -> None:
        pool = self.pool
        others = pool.stats()["workers"][1:]  # the first is spared, so that a leak in it shows
        victim = others[int(whom * len(others))]
        if fault in ENV_FAULTS:
            arm = methodcaller("arm", fault, 1 + int(when * per_env / 2))
            pool.apply(arm, victim["env_ids"][int(whom * 1e6) % ENVS_PER_WORKER])
        elif fault == "interrupt":
            self._schedule(partial(signal.raise_signal, signal.SIGINT), when * per_env)
        elif fault in ("kill", "stop"):
            process = psutil.Process(victim["pid"])
            self._schedule(partial(self._signal, process, fault), when * per_env)
        else:
            grow = pool.num_workers == WORKERS[0] or (
                fault == "add" and pool.num_workers < WORKERS[-1]
            )
            fault = "add" if grow else "remove"
            self._by_hand(2, partial(self._resize, grow))
        self.injected[fault] += 1

    def _schedule(self, fault: Callable[[], None], steps_per_env: float) -> None:
        self._due = fault
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + steps_per_env * 1e-4)

    def _signal(self, process: psutil.Process, fault: str) -> None:
        self._due = None
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    def _on_interrupt(self, *_: object) -> None:
        """Ctrl-C is for the library to survive. In the soak's own code, it tries again soon."""
        if self._due is None:
            sys.exit("interrupted")
        if any(frame.f_code in INTERRUPTIBLE for frame, _ in traceback.walk_stack(sys._getframe())):
            self._due = None
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 1e-4)

    def _resize(self, grow: bool) -> None:
        if grow:
            self.pool.add_workers(1, envs_per_worker=ENVS_PER_WORKER)
        else:
            self.pool.remove_workers(1)

    def _policy(self, batch: rollout.Batch) -> np.ndarray:
        cells_of(batch.obs)
        batch.obs[::7] = 0  # which must not reach any successor or rollout
        return self._actions.integers(ACTIONS, size=len(batch))

    def _by_steps(self, per_env: int) -> None:
        data = insist(partial(self._collector.collect, steps=per_env))
        counts = np.bincount(data.env_id)[self.pool.env_ids]
        require(counts == per_env, "collect(steps=T) did not give T steps of every env")
        self.ledger.add(data)

    def _by_total(self, per_env: int) -> None:
        try:
            data = self._collector.collect(total=per_env * self.pool.num_envs)
            require(len(data) >= per_env * self.pool.num_envs, "collect(total=n) gave too few")
        except KeyboardInterrupt:
            data = self._collector.flush()
        self.ledger.add(data)

    def _by_hand(self, per_env: int, in_flight: Callable[[], None] = lambda: None) -> None:
        pool, parts, last_rows = self.pool, [], np.full(len(self._obs), -1)
        wanted, rows, cut_rows = per_env * pool.num_envs, 0, []
        self._answer(pool.waiting())
        in_flight()
        while pool.in_flight:
            batch = insist(pool.recv)
            ends = batch.outcomes
            env = ends.env_id
            columns = ends.reward, ends.terminated, ends.truncated, ends.next_obs
            parts.append((env, self._obs[env], self._action[env], *columns))
            last_rows[env] = np.arange(rows, rows + len(env))
            last_rows[env[ends.terminated | ends.truncated]] = -1
            rows += len(env)
            cut_rows += [last_rows[env_id] for env_id, _ in batch.cut]
            if rows < wanted:
                self._answer(batch)
        data = Transitions(*map(np.concatenate, zip(*parts, strict=True)))
        data.truncated[[row for row in cut_rows if row >= 0]] = True
        self.ledger.add(data)

    def _answer(self, batch: rollout.Batch) -> None:
        self._obs[batch.env_id] = cells_of(batch.obs)
        self._action[batch.env_id] = actions = self._policy(batch)
        insist(partial(self.pool.send, actions))

    def _audit(self) -> None:
        """Every step that a running env has made must have been delivered."""
        theirs = np.array(self.pool.get_attr("obs"))
        ours = self.ledger.latest[self.pool.env_ids]
        same = theirs[:, INSTANCE] == ours[:, INSTANCE]
        require(theirs[:, COUNT] == ours[:, COUNT] * same, "an env made a step that never arrived")


def insist(call: Callable[[], Any]) -> Any:
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            return call()


def main(
    steps: int = 100_000_000,
    faults: int = 1000,
    seed: int = 0,
    step_timeout: float = 1.0,
    frames: bool = False,
) -> None:
    """Run until both `steps` and `faults` are reached, and print the figures as JSON."""
    warnings.simplefilter("ignore", rollout.RestartWarning)
    order, me, began = np.random.default_rng(seed), psutil.Process(), time.monotonic()
    plan = order.permutation(np.resize(FAULTS, faults)).tolist()
    megabytes = []  # after each round: the parent's, and the first worker's
    with rollout.Pool(
        Framed if frames else Chain,
        WORKERS[0] * ENVS_PER_WORKER,
        num_workers=WORKERS[0],
        seed=seed,
        on_failure="restart",
        max_restarts=2 * faults,
        step_timeout=step_timeout,
    ) as pool:
        soak = Soak(pool, seed, (faults + WORKERS[0]) * ENVS_PER_WORKER)
        pool.recv(wait_all=True)
        for done, fault in enumerate(plan):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            soak.round(fault, -((soak.ledger.steps - steps) // (faults - done)))
            first = pool.stats()["workers"][0]
            # Blocks come and go with the sizes of the rounds, so they have a bound instead.
            memory = memory_in_use()
            own = memory.rss - frames * memory.shared
            require(not frames or block_megabytes() < MOST_BLOCK_MB, "blocks have piled up")
            megabytes.append((own / 1e6, first["memory_bytes"] / 1e6))
            if done % 50 == 49:
                print(f"{done + 1} faults, {soak.ledger.steps:,} steps", file=sys.stderr)
        while soak.ledger.steps < steps:
            soak.round("stall", steps - soak.ledger.steps)
        restarts = pool.stats()["restarts"]
    faulthandler.cancel_dump_traceback_later()
    require(not me.children(), "a worker is left")
    _, early, _, late = (np.median(part, axis=0) for part in np.array_split(megabytes, 4))
    figures = {
        "steps": soak.ledger.steps,
        "faults": dict(sorted(soak.injected.items())),
        "restarts": restarts,
        "first_worker_restarts": first["restarts"],
        "parent_mb": [round(early[0], 1), round(late[0], 1)],
        "first_worker_mb": [round(early[1], 1), round(late[1], 1)],
        "seconds": round(time.monotonic() - began),
    }
    print(json.dumps(figures))
    require(late - early < GROWTH_MB, "memory has grown")


if __name__ == "__main__":
    cyclopts.run(main)
