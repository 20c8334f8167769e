"""Envs in the caller's process have global generators of their own."""

import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollout._protocol.seeds import seed_global_generators
from rollout._worker.generators import Generators

# Normal draws come in pairs, of which one waits in the generator.
DRAWS = [
    lambda python, numpy: python.random(),
    lambda python, numpy: python.gauss(0, 1),
    lambda python, numpy: numpy.randn(),
    lambda python, numpy: numpy.rand(700).sum(),
    lambda python, numpy: numpy.binomial(100, 0.3),
]


@given(st.lists(st.sampled_from([None, *DRAWS]), max_size=30))
def test_each_side_draws_as_if_it_were_alone(moves):
    generators, side = Generators(), 0
    oracles = [(random.Random(seed), np.random.RandomState(seed)) for seed in (0, 1)]
    for seed in (0, 1):
        seed_global_generators(seed)
        generators.swap()
    for draw in moves:
        if draw is None:
            generators.swap()
            side = 1 - side
        else:
            assert draw(random, np.random) == draw(*oracles[side])
