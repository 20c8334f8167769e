"""A sample of each stored format: `python -m tests.formats.samples tests/fixtures/VERSION`.

Run it for a release that changes a format. Never write the samples of an earlier release again.
"""

import json
import pickle
import sys
from argparse import Namespace
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import partial
from operator import methodcaller
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from gymnasium import spaces

import rollout
import rollout.actors
from rollout import Act, Ragged
from rollout.dataset import Writer
from tests.formats import envs

CONFIG = {"seed": 0, "env": {"factory": "game:make"}, "day": date(2020, 1, 2)}
SPACES = [{role: both[at] for role, both in envs.Duel.SPACES.items()} for at in (0, 1)]
STATE_SPACE = dict.fromkeys(envs.Duel.SPACES, envs.Duel().state_space())
FRAME_STACKS = {"first": {"frames": 2}, "second": None}
KINDS = {"single": envs.monitored, "hosted": envs.hosted, "turns": envs.Duel}
NESTED = spaces.Dict({"a.b": spaces.Box(0, 9, (2,)), "c": spaces.Tuple([spaces.Box(0, 9, ())])})

# Those that a dataset gives back as they were.
VALUES = {
    "scalars": [None, True, 2**70, -np.inf, "\ud800", b"\x00\xff", 1 - 2j, np.float32(1.5)],
    "containers": [(1, [2.0]), {3}, frozenset({4}), {1: "a", "$b": 2}, range(3), slice(1, 2)],
    "arrays": [
        np.int16([[1, 2]]),
        np.array(["a", 1], object),
        Ragged.from_lengths(np.ones(1), [1]),
    ],
    "collections": [deque([1], 2), OrderedDict(a=1), Counter("aa"), defaultdict(int, a=1)],
    "more": [ChainMap({"a": 1}), SimpleNamespace(a=1), bytearray(b"a"), PurePosixPath("a/b")],
    "numbers": [Decimal("1.10"), Fraction(1, 3), UUID(int=5)],
    "times": [
        date(2020, 1, 2),
        time(3, 4),
        timedelta(5),
        datetime(2020, 1, 2, tzinfo=timezone.utc),
    ],
}


class Pair(NamedTuple):
    left: Any
    right: Any


def remember(batch):
    """Its state counts a life's moves."""
    moves = np.zeros(len(batch)) if batch.state is None else batch.state["moves"][0]
    action = batch.obs if isinstance(batch.obs, tuple) else moves.astype(int) % 3
    extras = {"moves": moves, "odd": (np.complex64(1j * moves), np.zeros((len(batch), 0)))}
    return Act(action, extras, {"moves": [moves + 1]})


@contextmanager
def collector(kind, seed=0, **options):
    env, turns = options.pop("env", KINDS[kind]), kind == "turns"
    more = {"roles": envs.side, "global_state": True} if turns else {}
    policy = dict.fromkeys(envs.Duel.SPACES, remember) if turns else remember
    with rollout.Pool(env, 2, num_workers=1, seed=seed, **more) as pool:
        yield rollout.Collector(pool, policy, **options)


def actors(seed=0):
    return rollout.actors.Collector(
        envs.monitored, remember, actors=2, num_envs=1, num_workers=0, seed=seed
    )


def teach(pool):
    """A kept call of each kind. They leave the level at 3, and the prize of env 1 at 7."""
    pool.apply(methodcaller("set_wrapper_attr", "level", 1), keep=True)
    pool.call("promote", 2, keep=True)
    pool.set_attr("prize", 7, [1])


def rollouts():
    """Three calls, of which the first has a role without rows, and then an edited selection."""
    env = partial(envs.Duel, VALUES)
    with collector("turns", env=env, info_keys={"time": -1}, state_every=2) as duels:
        calls = [duels.collect(steps=steps) for steps in (2, 6, 5)]
    selection = calls[1]["first"][::2]
    selection.obs["frames"] += 100
    selection.next_global_state *= 2
    selection.extras["listed"] = [selection.step + 1, selection.step.astype(str)]
    return [*calls, {"first": selection}]


def with_objects():
    """What a dataset cannot give back as it was."""
    ring = Namespace(size=1)
    ring.next = ring
    env = partial(envs.Duel, {"ring": ring, "pair": Pair(1, "a"), "other": ...})
    with collector("turns", env=env) as duels:
        data = duels.collect(steps=5)["first"]
    data.extras["p"] = Pair(data.step, data.agent)
    return {"first": data}


def statistics():
    """Observations whose means are [2, 4] and 1, and whose variances are [1, 4] and 1."""
    return {"a.b": np.float32([[1, 2], [3, 6]]), "c": (np.float32([0, 2]),)}


def write(folder):
    folder.mkdir()

    def store(name, value):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, 4))

    store("rollouts", calls := rollouts())
    for run in calls, [with_objects()]:
        with Writer(folder / "dataset", CONFIG, resume=True) as writer:
            for data in run:
                writer.write(data, *SPACES, STATE_SPACE)
    (folder / "dataset/dataset.lock").unlink()

    for role, frame_stack in FRAME_STACKS.items():
        replay = rollout.Replay(5, n_step=2, gamma=0.5, frame_stack=frame_stack, seed=0)
        replay.add(data[role] for data in calls[:2])
        replay.save(folder / f"replay-{role}.npz")
        store(f"replay-{role}", {"state": replay.state_dict(), "sample": tuple(replay.sample(9))})

    normalizer, scaler = rollout.Normalizer(NESTED), rollout.RewardScaler()
    normalizer.update(statistics())
    scaler.update(calls[1]["first"])
    for name, part in ("normalizer", normalizer), ("reward-scaler", scaler):
        (folder / f"{name}.json").write_text(json.dumps(part.state_dict()))

    for kind in KINDS:
        with collector(kind) as each:
            if kind == "single":
                teach(each.pool)
            before = each.collect(steps=3)
            states = {"state": each.state_dict(), "with envs": each.state_dict(envs=True)}
            store(f"collector-{kind}", states | {"before": before})
    with actors() as each:
        teach(each)
        each.policy = remember
        before = each.collect(steps=3)
        states = {"state": each.state_dict(), "with envs": each.state_dict(envs=True)}
        store("actors", states | {"before": before})
    write_with_torch(folder)


def write_with_torch(folder):
    import torch

    from rollout.torch import Normalizer, Policy, export

    class Agent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.normalizer = Normalizer(NESTED)
            self.scale = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, obs, mask, state=None):
            seen = self.normalizer(obs)["a.b"] * self.scale
            total = seen if state is None else seen + state
            return Act((torch.rand(len(seen), 2) + mask).argmax(1), {"seen": seen}, total)

    agent = Agent()
    agent.normalizer.update(statistics())
    torch.save(agent.normalizer.state_dict(), folder / "normalizer.pt")
    policy = Policy(agent, info_keys=["mask"])
    export(policy, folder / "policy.onnx", NESTED, infos={"mask": np.float32([0, 1])})


if __name__ == "__main__":
    from tests.formats import samples  # so that nothing is stored as part of `__main__`

    samples.write(Path(sys.argv[1]))
