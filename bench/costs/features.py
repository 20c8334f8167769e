"""What each feature costs, on few envs and on many: `python -m bench.costs.features`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import cyclopts
import gymnasium as gym
import numpy as np

import rollout
from bench import envs
from bench.compare.report import table

Turn = Callable[[], int]  # does some work, and counts its transitions
STEPS_PER_CALL = 32


class Reporting(gym.Wrapper):
    """CartPole with the infos of a game: a mask, a score and a metric."""

    def __init__(self) -> None:
        super().__init__(envs.cartpole())
        self.info = {"mask": np.ones(2, bool), "score": 1.0, "metrics": {"goals": 1}}

    def reset(self, **arguments: Any) -> tuple:
        return self.env.reset(**arguments)[0], self.info

    def step(self, action: int) -> tuple:
        return *self.env.step(action)[:4], self.info


def lean(batch: rollout.Batch) -> np.ndarray:
    return (batch.obs[:, 2] > 0).astype(int)


def by_hand(read: Callable[[rollout.Batch], object], pool: rollout.Pool) -> Turn:
    def turn() -> int:
        batch = pool.recv()
        read(batch)
        pool.send(lean(batch))
        return len(batch)

    return turn


plainly = partial(by_hand, len)


def by_env_id(pool: rollout.Pool) -> Turn:
    def turn() -> int:
        batch = pool.recv()
        pool.send(lean(batch), batch.env_id)
        return len(batch)

    return turn


def collecting(pool: rollout.Pool, policy: Any = lean, use: Any = len, **options: Any) -> Turn:
    collector = rollout.Collector(pool, policy, **options)

    def turn() -> int:
        use(collector.collect(steps=STEPS_PER_CALL))
        return STEPS_PER_CALL * pool.num_envs

    return turn


def in_total(pool: rollout.Pool) -> Turn:
    collector = rollout.Collector(pool, lean)
    return lambda: len(collector.collect(total=STEPS_PER_CALL * pool.num_envs))


def evaluating(pool: rollout.Pool) -> Turn:
    collector = rollout.Collector(pool, lean)
    return lambda: collector.evaluate(2 * pool.num_envs).lengths.sum()


def transitions(batch: rollout.Batch) -> object:
    ends = batch.outcomes
    return ends.env_id, ends.reward, ends.terminated, ends.truncated, ends.next_obs


def with_extras(batch: rollout.Batch) -> rollout.Act:
    return rollout.Act(lean(batch), {"value": batch.obs[:, 0], "log_prob": batch.obs[:, 1]})


def with_state(batch: rollout.Batch) -> rollout.Act:
    state = np.zeros((len(batch), 64), np.float32) if batch.state is None else batch.state
    return rollout.Act(lean(batch), state=state)


def advantages(data: rollout.Rollout) -> object:
    return rollout.gae(data, data.extras["value"], data.bootstrap.obs[:, 0])


@dataclass
class Feature:
    name: str
    start: Callable[[rollout.Pool], Turn] = plainly
    options: dict[str, Any] = field(default_factory=dict)


FEATURES = [
    Feature("`ordered`", options={"ordered": True}),
    Feature("restarts and `step_timeout`", options={"on_failure": "restart", "step_timeout": 9}),
    Feature("`probe`, read", partial(by_hand, lambda b: b.probes), {"probe": lambda env: 1.0}),
    Feature("`send` with env ids", by_env_id),
    Feature("whole outcomes", partial(by_hand, transitions)),
    Feature("infos as dicts", partial(by_hand, lambda batch: list(batch.infos))),
    Feature("an info column", partial(by_hand, lambda batch: batch.infos.column("mask"))),
    Feature("metrics", partial(by_hand, lambda batch: batch.metrics)),
    Feature("`collect(steps=)`", collecting),
    Feature("`collect(total=)`", in_total),
    Feature("extras and GAE", partial(collecting, policy=with_extras, use=advantages)),
    Feature("recurrent state", partial(collecting, policy=with_state)),
    Feature("`info_keys`", partial(collecting, info_keys=["mask", "score"])),
    Feature(
        "two roles",
        partial(collecting, policy={"0": lean, "1": lean}),
        {"roles": lambda env_id, _: str(env_id % 2)},
    ),
    Feature("`evaluate`", evaluating),
]


def rate(turn: Turn, seconds: float, num_envs: int) -> float:
    """Over enough rounds that the one left in flight, and the first slow ones, hardly count."""
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or steps < STEPS_PER_CALL * num_envs:
        steps += turn()
    return steps / elapsed


def share(feature: Feature, plain: rollout.Pool, rounds: int, seconds: float) -> float:
    with rollout.Pool(Reporting, plain.num_envs, seed=0, **feature.options) as pool:
        turns = feature.start(pool), plainly(plain)
        rates = [[rate(turn, seconds, pool.num_envs) for turn in turns] for _ in range(rounds + 1)]
    return median(with_it / without for with_it, without in rates[1:])  # the first warms up


def main(
    *names: str, sizes: tuple[int, ...] = (1, 8, 64, 1024), rounds: int = 3, seconds: float = 0.1
) -> None:
    """Print the speed with each feature whose name holds one of `names`, as a share of without."""
    chosen = [each for each in FEATURES if any(name in each.name for name in names or [""])]
    columns = [[feature.name for feature in chosen]]
    for size in sizes:
        with rollout.Pool(Reporting, size, seed=0) as plain:
            columns.append([f"{share(each, plain, rounds, seconds):.0%}" for each in chosen])
    print(table(["with", *map(str, sizes)], [list(row) for row in zip(*columns, strict=True)]))


if __name__ == "__main__":
    cyclopts.run(main)
