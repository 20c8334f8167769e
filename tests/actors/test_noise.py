"""Needs no running Ray."""

import random
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollout.actors.noise import reseed

GENERATORS = {
    "numpy": (np.random.default_rng, lambda rng: rng.random()),
    "philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda rng: rng.random()),
    "spawned": (np.random.default_rng, lambda rng: rng.spawn(1)[0].random()),
    "legacy": (np.random.RandomState, lambda rng: rng.randn()),
    "python": (random.Random, lambda rng: rng.gauss(0, 1)),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda rng: torch.randn(1, generator=rng).item(),
    ),
    "space": (lambda seed: spaces.Box(0, 1, seed=seed), lambda space: space.sample().item()),
}


def in_global(rng, draw):
    return eval("lambda: [draw(rng) for _ in 'a'][0]", {"rng": rng, "draw": draw})


def in_other_module(rng, draw):
    utils = ModuleType("utils")
    utils.rng = rng
    return eval("lambda: draw(utils.rng)", {"utils": utils, "draw": draw})


def in_base_class(rng, draw):
    base = type("Base", (), {"rng": rng})
    return type("Policy", (base,), {"__call__": lambda self: draw(self.rng)})()


def in_attribute(rng, draw):
    holder = SimpleNamespace(parts={"a": [np.array([rng, None])]})
    holder.cycle = holder
    return lambda: draw(holder.parts["a"][0][0])


def in_default(rng, draw):
    return lambda rng=rng: draw(rng)


def in_partial(rng, draw):
    return partial(draw, rng)


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize(
    "hold", [in_global, in_other_module, in_base_class, in_attribute, in_default, in_partial]
)
def test_a_policy_s_noise_follows_the_seed_wherever_its_generator_is(kind, hold):
    def noise(seed):
        make, draw = GENERATORS[kind]
        policy = hold(make(0), draw)
        policy()  # a normal distribution may keep its next number
        reseed(policy, np.random.SeedSequence(seed))
        return policy()

    assert noise(1) == noise(1) != noise(2)


def test_generators_differ_from_each_other_and_a_stranger_s_is_left_alone():
    scope = {name: np.random.default_rng(0) for name in ("one", "other", "of_an_env")}
    policy = eval("lambda: (one.random(), other.random(), sys.path)", scope | {"sys": sys})
    reseed(policy, np.random.SeedSequence(0))
    one, other, _ = policy()
    assert one != other
    assert scope["of_an_env"].random() == np.random.default_rng(0).random()
