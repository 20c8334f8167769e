"""What each part of the hot path costs alone: `python -m bench.costs.micro`."""

import multiprocessing
import os
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
from gymnasium import spaces

import rollout
from bench import envs
from bench.compare.report import table
from rollout._codec.spaces import layout_of
from rollout._codec.values import dump
from rollout._shm import Channel, Doorbell

Rows = Iterator[tuple[str, float, str]]
BATCH = 64
SPACES = {
    "64 floats": spaces.Box(0, 1, (64,)),
    "4x84x84 bytes": spaces.Box(0, 255, (4, 84, 84), np.uint8),
    "a Dict of 8": spaces.Dict({str(key): spaces.Box(0, 1, (8,)) for key in range(8)}),
    "a Sequence": spaces.Sequence(spaces.Box(0, 1, (8,)), stack=True, seed=0),
}


def nanoseconds(function: Callable[[], object]) -> float:
    timer = timeit.Timer(function)
    calls = max(1, timer.autorange()[0] // 8)
    return min(timer.repeat(5, calls)) / calls * 1e9


def rings() -> Rows:
    writer = Channel()
    with (
        closing(writer),
        closing(Channel(os.dup(writer.segment), os.dup(writer.overflow))) as reader,
    ):
        for size in (64, 4096, 1 << 20):
            cost = nanoseconds(
                lambda record=bytes(size): (writer.results.write(record), reader.results.take())
            )
            yield f"ring: write and read {size:,} bytes", cost, f"record, {size / cost:.1f} GB/s"


def wake_ups() -> Rows:
    yield "wake-up: worker polling", round_trip_cost(spin_ns=200_000), "round trip"
    yield "wake-up: worker asleep", round_trip_cost(spin_ns=0), "round trip"


def round_trip_cost(spin_ns: int) -> float:
    def echo() -> None:
        while True:
            channel.wait(spin_ns, 10**9)
            if channel.commands.take():
                doorbell.announce()

    def round_trip() -> None:
        doorbell.mark()
        channel.commands.write(b"x")
        channel.wake()
        while doorbell.arm(1):
            doorbell.sleep(1)

    with closing(Channel()) as channel, closing(Doorbell()) as doorbell:
        child = multiprocessing.get_context("fork").Process(target=echo, daemon=True)
        child.start()
        cost = nanoseconds(round_trip)
        child.kill()
        child.join()
    return cost


def packing() -> Rows:
    for name, space in SPACES.items():
        layout, rows = layout_of(space), [space.sample() for _ in range(BATCH)]
        cost = nanoseconds(lambda layout=layout, rows=rows: layout.stack(rows))
        yield f"pack and gather: {name}", cost / BATCH, "row"
    info = {f"key_{number}": np.float64(number) for number in range(4)}
    yield "pack: an info of 4 numbers", nanoseconds(lambda: dump(info)), "info"


def gathering() -> Rows:
    for name, env in (("64 floats", envs.Null), ("4x84x84 bytes", envs.image)):
        with rollout.Pool(env, BATCH, num_workers=1) as pool:
            pool.recv(wait_all=True)
            yield f"gather from a ring: {name}", nanoseconds(pool.waiting) / BATCH, "row"


def advantages() -> Rows:
    with rollout.Pool(envs.Null, BATCH) as pool:
        data = rollout.Collector(pool, lambda batch: batch.agent).collect(steps=1024)
    values, last = data.obs[:, 0].copy(), data.bootstrap.obs[:, 0]
    yield "GAE", nanoseconds(lambda: rollout.gae(data, values, last)) / len(data), "row"
    rows = np.random.default_rng(0).permutation(len(data))[:256]
    yield "a minibatch of 256", nanoseconds(lambda: data[rows]) / 256, "row"


def main() -> None:
    parts = rings, wake_ups, packing, gathering, advantages
    rows = [[name, f"{cost:,.0f}", unit] for part in parts for name, cost, unit in part()]
    print(table(["part", "ns", "per"], rows))


if __name__ == "__main__":
    main()
