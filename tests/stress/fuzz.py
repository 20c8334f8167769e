"""Feeds damaged bytes to the parent's decoders: `python -m tests.stress.fuzz`.

Nothing but a `RolloutError` may come out. A *pool* case lets a worker in this process write real
records, damages some of the bytes that it has just written, and ends that worker. The parent's
real code then reads them. A *value* case damages one encoded info.
"""

import faulthandler
import json
import os
import random
import warnings
from collections import Counter
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import cyclopts
import numpy as np
from gymnasium import spaces

import rollout
from rollout._codec.values import dump, load, pick
from rollout.drivers import AgentsDriver, Driver, HostDriver

HANG_SECONDS = 120  # for one case
EDGES = [0, 1, 2, 15, 16, 17, 34, 35, 64, 255, 2**15, 2**16, 2**26, 2**31, 2**32, 2**63, 2**64]
VALUES = [
    *(None, True, -3, 2**70, 0.5, "tëxt", b"\0bytes", np.float16(2), np.complex128(1j)),
    *(np.arange(6).reshape(2, 3), np.empty((0, 2), bool), Fraction(1, 3), [1, (2, [3])]),
    {"metrics": {"speed": 1.5, "hits": (2, 3.0, 1.0, 2.0)}, (1, 2): {"deep": {}}},
]
SMALL = spaces.Box(0, 9, (3,), np.float32)
ACTIONS = spaces.Discrete(3)
OBSERVATIONS = [
    SMALL,
    spaces.Box(0, 255, (70_000,), np.uint8),  # goes to a block, or moves the ring to a new region
    spaces.Tuple([spaces.Text(5), spaces.Box(0, 255, (5_000,), np.uint8)]),
    spaces.Dict(a=SMALL, b=spaces.Tuple([spaces.Discrete(4), spaces.Text(5)])),
    spaces.Sequence(spaces.Dict(x=spaces.Sequence(SMALL, stack=True))),
    spaces.Graph(SMALL, spaces.Discrete(3)),
    spaces.OneOf([SMALL, spaces.MultiBinary(2)]),
]


def some_info(chance: random.Random) -> dict[Any, Any]:
    return {"key": chance.choice(VALUES)} | (VALUES[-1] if chance.random() < 0.2 else {})


class Single(Driver):
    object_rewards = True

    def __init__(self, space: spaces.Space, chance: random.Random) -> None:
        super().__init__(None)
        self.space, self.chance = space, chance

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        return self.space, ACTIONS

    def reset(self, seed: int | None, options: Any) -> Any:
        return self.space.sample(), some_info(self.chance)

    def step(self, action: Any) -> Any:
        obs, info = Single.reset(self, None, None)
        reward = self.chance.choice([1.0] * 9 + ["much"])
        return obs, reward, self.chance.random() < 0.2, self.chance.random() < 0.1, info


class Agents(Single, AgentsDriver):
    def reset(self, seed: int | None, options: Any) -> Any:
        return {name: self.space.sample() for name in ("ann", 7, ("bo", 1))}, None

    def step(self, actions: Any) -> Any:
        results = {name: Single.step(self, 0) for name in [*actions, self.chance.random()]}
        return tuple({name: result[at] for name, result in results.items()} for at in range(5))


class Hosted(Single, HostDriver):
    size = 3

    def spaces(self, agent: Any) -> tuple[Any, Any]:
        return SMALL, ACTIONS

    def reset(self, seed: int | None, options: Any) -> Any:
        return np.ones((3, 3), np.float32), [some_info(self.chance) for _ in range(3)]

    def step(self, actions: Any) -> Any:
        obs, infos = self.reset(None, None)
        ended = [self.chance.random() < 0.4 for _ in range(3)]
        return obs, np.ones(3), ended, [False] * 3, infos, None


def damage(data: bytearray, at: int, chance: random.Random) -> None:
    """Change a few bytes at or near `at`."""
    width = chance.choice([1, 2, 4, 8])
    at -= at % width if chance.random() < 0.7 else 0
    old = int.from_bytes(data[at : at + width], "little")
    source = chance.randrange(max(0, at - 200), at + 1)
    new = chance.choice(
        [
            chance.choice(EDGES) - chance.randrange(2),
            old ^ 1 << chance.randrange(8 * width),
            old + chance.randint(-20, 20),
            chance.getrandbits(64),
            int.from_bytes(data[source : source + width], "little"),
        ]
    )
    patch = (new % 256**width).to_bytes(width, "little")
    if chance.random() < 0.05:
        patch = chance.choice([bytes, chance.randbytes])(chance.randrange(200))
    data[at : at + len(patch)] = patch[: len(data) - at]


def sabotage(worker: Any, rounds: int, chance: random.Random) -> None:
    """After that many rounds of work, the worker damages what it wrote in the last, and ends."""
    work, channel = worker.process.run, worker.link.channel

    def run() -> None:
        nonlocal rounds
        rounds -= 1
        if rounds > 0:
            return work()
        if rounds < 0:
            worker.process.ended = True
            return
        before = {fd: _contents(fd) for fd in (channel.segment, channel.overflow)}
        work()
        for fd, old in before.items():
            data = _contents(fd)
            written = np.flatnonzero(
                np.frombuffer(old.ljust(len(data), b"\0"), "B") != bytearray(data)
            )
            for _ in range(chance.choice([1, 1, 2, 8]) if len(written) else 0):
                # Often at either end, where a large record has its header and items.
                some = chance.choice([written, written, written[:60], written[-60:]])
                damage(data, min(chance.choice(some) + chance.randrange(4), len(data) - 1), chance)
            os.pwrite(fd, data, 0)

    worker.process.run = run


def _contents(fd: int) -> bytearray:
    return bytearray(os.pread(fd, os.fstat(fd).st_size, 0))


def read_all(table: Any) -> None:
    """Build every column, also after one has failed."""
    for name in dir(table):
        if not name.startswith("_"):
            attempt(partial(getattr, table, name))
    attempt(lambda: (list(table.infos), table.infos.column("key", None)))


def attempt(action: Callable[[], object]) -> str:
    try:
        action()
    except rollout.RolloutError as error:
        return type(error).__name__
    return "no error"


def by_hand(pool: rollout.Pool, chance: random.Random) -> None:
    for _ in range(6):
        batch = pool.recv(wait_all=chance.random() < 0.5)
        for link in pool.core.scheduler.links:
            link.detach()  # onto the heap, where AddressSanitizer knows the bounds
        for table in (batch, batch.outcomes, batch.cut):
            read_all(table)
        pool.send(np.zeros(len(batch), int))
        if chance.random() < 0.2:
            pool.apply(lambda env: VALUES)


def by_collector(pool: rollout.Pool, chance: random.Random) -> None:
    def policy(batch: rollout.Batch) -> rollout.Act:
        return rollout.Act(np.zeros(len(batch), int), state=batch.step)

    collector = rollout.Collector(pool, policy, info_keys={"key": None})
    try:
        data = collector.collect(steps=5)
    except rollout.RolloutError:
        attempt(collector.flush)
        raise
    attempt(lambda: (data.next_obs, data.bootstrap, list(data.episodes.infos)))


def pool_case(chance: random.Random) -> None:
    space = chance.choice(OBSERVATIONS)
    space.seed(chance.getrandbits(32))
    factory = partial(chance.choice([Single, Agents, Hosted]), space, chance)
    with rollout.Pool(
        factory,
        chance.randint(1, 3),
        num_workers=0,
        seed=0,
        probe=chance.choice([None, lambda env: VALUES[9]]),
        on_failure=chance.choice(["raise", "restart"]),
    ) as pool:
        sabotage(pool.core.supervisor.shards[0].workers[0], chance.randint(1, 4), chance)
        chance.choice([by_hand, by_collector])(pool, chance)


def value_case(chance: random.Random) -> None:
    data = bytearray(dump({"first": chance.choice(VALUES)} | some_info(chance)))
    for _ in range(chance.choice([1, 1, 2, 8])):
        damage(data, chance.randrange(len(data)), chance)
    blob = bytes(data[: chance.choice([None, None, chance.randrange(len(data))])])
    attempt(partial(pick, [blob], "key", None))
    load(blob)


def main(pools: int = 50_000, values: int = 2_000_000, seed: int = 0) -> None:
    """Run that many cases of each kind, and print how they ended as JSON."""
    faulthandler.enable()
    warnings.simplefilter("ignore", rollout.RestartWarning)
    endings: dict[str, Counter[str]] = {}
    for case, count in ((pool_case, pools), (value_case, values)):
        endings[case.__name__] = Counter()
        for number in range(count):
            if case is pool_case or number % 10_000 == 0:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            try:
                ending = attempt(partial(case, random.Random(f"{seed} {number}")))
            except Exception as error:
                raise SystemError(f"{case.__name__} {number} of seed {seed} failed") from error
            endings[case.__name__][ending] += 1
    print(json.dumps(endings))


if __name__ == "__main__":
    cyclopts.run(main)
