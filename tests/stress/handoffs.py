"""Stress the sleep and wake handshake: `python -m tests.stress.handoffs --handoffs 10000000`.

Numbered records go to workers and back, with random delays on both sides. Every sleep is long
enough that only a wake-up can end it in time, so a lost one shows as a sleep that ran out.
"""

import multiprocessing
import random
import time
from dataclasses import dataclass

import cyclopts

from rollout._shm import Channel, Doorbell

PATIENCE_SECONDS = 5


@dataclass
class Tally:
    handoffs: int = 0  # in either direction
    parent_sleeps: int = 0
    lost: int = 0
    reordered: int = 0


def dawdle(generator: random.Random) -> None:
    """Mostly a moment, which moves one side's steps against the other's; rarely a real sleep."""
    draw = generator.random()
    if draw < 0.002:
        time.sleep(draw / 10)
    for _ in range(int(draw**3 * 200)):
        pass


def echo(channel: Channel, doorbell: Doorbell, seed: int) -> None:
    generator = random.Random(seed)
    while True:
        channel.wait(generator.choice((0, 0, 0, 3000)), 10**11)
        while (record := channel.commands.take()) is not None:
            dawdle(generator)
            channel.results.write(record)
            doorbell.announce()
            dawdle(generator)


def record(number: int) -> bytes:
    return number.to_bytes(8, "little") * (1 + number * 7919 % 61)


def stress(*, handoffs: int = 10_000_000, workers: int = 2, seed: int = 0) -> Tally:
    generator, tally, doorbell = random.Random(seed), Tally(), Doorbell()
    channels = [Channel() for _ in range(workers)]
    sent, received = [0] * workers, [0] * workers
    fork = multiprocessing.get_context("fork")
    children = [
        fork.Process(target=echo, args=(channel, doorbell, seed + 1 + index), daemon=True)
        for index, channel in enumerate(channels)
    ]
    for child in children:
        child.start()
    try:
        while 2 * sum(received) < handoffs and not tally.lost:
            for _ in range(generator.randint(1, 3)):
                index = generator.randrange(workers)
                channels[index].commands.write(record(sent[index]))
                channels[index].wake()
                sent[index] += 1
                dawdle(generator)
            goal = generator.randint(sum(received) + 1, sum(sent))
            while not tally.lost:
                doorbell.mark()
                for index, channel in enumerate(channels):
                    while (found := channel.results.take()) is not None:
                        tally.reordered += found != record(received[index])
                        received[index] += 1
                if sum(received) >= goal:
                    break
                dawdle(generator)
                if doorbell.arm(goal - sum(received)):
                    tally.parent_sleeps += 1
                    tally.lost += not doorbell.sleep(PATIENCE_SECONDS)
    finally:
        for child in children:
            child.kill()
            child.join()
            child.close()
        for resource in (doorbell, *channels):
            resource.close()
    tally.handoffs = 2 * sum(received)
    return tally


def main(*, handoffs: int = 10_000_000, workers: int = 2, seed: int = 0) -> None:
    tally = stress(handoffs=handoffs, workers=workers, seed=seed)
    print(tally)
    raise SystemExit(bool(tally.lost or tally.reordered))


if __name__ == "__main__":
    cyclopts.run(main)
