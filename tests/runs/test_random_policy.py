from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rollout import ConfigError
from rollout import _tree as tree
from rollout._codec.spaces import layout_of
from rollout.drivers.rlgym import for_actions
from rollout.runs import hashed_random
from rollout.runs.random_policy import policy_for

LARGEST = np.finfo(np.float64).max
LEAVES = [
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], np.int8, start=[[0, 1], [-1, 2]]),
    spaces.MultiBinary((2, 2)),
    spaces.Box(-1, 1, ()),
    spaces.Box(np.float32([-np.inf, 2, -np.inf, 3]), np.float32([np.inf, np.inf, -2, 3])),
    spaces.Box(-LARGEST, LARGEST, (2,), np.float64),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(0, 1, (2,), bool),
    spaces.Box(2**63 - 5, 2**63 + 5, (1,), np.uint64),
    spaces.Box(-(2**63), 2**63 - 1, (1,), np.int64),
    spaces.Box(-np.inf, np.inf, (2,), np.int32),
    spaces.Box(120, np.inf, (2,), np.int8),
    spaces.Text(5, min_length=0, charset="aé😀"),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.Graph(spaces.Discrete(3), None),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
]
SPACES = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: (
        st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(spaces.Dict)
        | st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.lists(parts, min_size=1, max_size=3).map(spaces.OneOf)
        | parts.map(spaces.Sequence)
    ),
    max_leaves=4,
)


def draw(space, rows, seed=0):
    rows = np.asarray(rows)
    return policy_for(None, space, seed)(SimpleNamespace(life=rows // 100, step=rows % 100))


def one_by_one(space, rows):
    return layout_of(space, action=True).unstack(draw(space, rows), len(rows))


@pytest.mark.parametrize("space", LEAVES, ids=str)
def test_actions_are_in_their_space_and_vary(space):
    actions = one_by_one(space, range(200))
    assert all(map(space.contains, actions))
    assert len(set(map(repr, actions))) > 3


@given(SPACES, st.lists(st.integers(0, 2**62), min_size=1, max_size=5))
def test_an_action_does_not_depend_on_the_rest_of_its_batch(space, rows):
    together = one_by_one(space, rows)
    assert all(map(space.contains, together))
    assert repr(together) == repr([one_by_one(space, [row])[0] for row in rows])


def test_actions_are_uniform_and_independent():
    die = spaces.Discrete(6)
    space = spaces.Tuple([die, die, spaces.MultiDiscrete([6, 6])])
    rows = np.arange(72_000)
    first, second, cells = draw(space, rows)
    next_step, next_life = draw(space, rows + 1)[0], draw(space, rows + 100)[0]
    others = second, next_step, next_life, draw(space, rows, seed=1)[0]
    for one, other in [*((first, other) for other in others), cells.T]:
        counts = np.bincount(6 * one + other, minlength=36)
        assert ((counts - 2000) ** 2 / 2000).sum() < 75  # chi-squared, at about p = 0.0001


def test_floats_are_distributed_as_gymnasium_samples_them():
    space = spaces.Box(np.float32([-np.inf, 2, -np.inf, 3]), np.float32([np.inf, np.inf, -2, 5]))
    space.seed(0)
    quantiles = [0.1, 0.3, 0.5, 0.7, 0.9]
    theirs = np.quantile([space.sample() for _ in range(10_000)], quantiles, axis=0)
    ours = np.quantile(draw(space, range(10_000)), quantiles, axis=0)
    np.testing.assert_allclose(ours, theirs, atol=0.1)


def test_rlgyms_discrete_action_has_one_cell():
    actions = draw(for_actions(("discrete", 90)), range(5000))
    assert actions.shape == (5000, 1) and set(actions.ravel()) == set(range(90))


def test_a_space_of_the_users_own_is_asked_for_seeded_samples():
    class Words(spaces.Space):
        def sample(self, mask=None):
            return f"word {self.np_random.integers(10**9)}"

    words = draw(Words(), range(4))
    assert len(set(words)) == 4 and list(tree.take(words, [3])) == list(draw(Words(), [3]))


@pytest.mark.parametrize("space", [None, spaces.Space(), ("real", 3)])
def test_an_unknown_space_asks_for_a_policy(space):
    with pytest.raises(ConfigError, match=r"set policy\.factory"):
        policy_for(None, space, 0)


def test_the_kernels_refuse_arrays_that_they_would_misread():
    keys = np.arange(4)
    for wrong in (keys[:3], keys.astype(np.int32), np.arange(8)[::2]):
        with pytest.raises(TypeError):
            hashed_random.derive(keys, wrong)
