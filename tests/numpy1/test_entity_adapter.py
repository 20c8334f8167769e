from functools import partial

import entity_gym.env as entity_gym
import numpy as np
import pytest
from entity_gym.examples import CherryPick, MultiSnake, NotHotdog
from ragged_buffer import RaggedBufferI64

from rollout.adapters.entity_gym import VecEnv
from tests.numpy1.entity_envs import (
    EXAMPLES,
    Named,
    Replayable,
    Scripted,
    SnakeDuels,
    env_list,
    observation_with,
    rust_snakes,
)


def contents(value):
    """A `VecObs` as plain data, with its keys' order and every dtype and shape."""
    if hasattr(value, "as_array"):
        return contents(value.as_array()), value.size1().tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return [(key, contents(part)) for key, part in value.items()]
    return (type(value), contents(vars(value))) if hasattr(value, "__dict__") else value


def draw(envs, batch, rng):
    actions = {}
    for name, offer in batch.action_masks.items():
        lengths = offer.actors.size1()
        if isinstance(offer, entity_gym.VecSelectEntityActionMask):
            choices = rng.integers(np.repeat(offer.actees.size1(), lengths))
        else:
            scores = 1 + rng.random((lengths.sum(), len(envs.action_space()[name])))
            choices = (scores if offer.mask is None else scores * offer.mask.as_array()).argmax(1)
        actions[name] = RaggedBufferI64.from_flattened(choices[:, None], lengths)
    return actions


def assert_same_run(ours, theirs, steps=35):
    rng, space = np.random.default_rng(0), theirs.obs_space()
    try:
        assert isinstance(ours, entity_gym.VecEnv)
        assert (len(ours), ours.obs_space()) == (len(theirs), space)
        assert ours.action_space() == theirs.action_space()
        for _ in range(2):
            found, expected = [ours.reset(space)], [theirs.reset(space)]
            for _ in range(steps):
                actions = draw(theirs, expected[-1], rng)
                found.append(ours.act(actions, space))
                expected.append(theirs.act(actions, space))
            # Only now, since no later step may change an earlier result.
            assert list(map(contents, found)) == list(map(contents, expected))
    finally:
        ours.close()


@pytest.mark.parametrize("name", EXAMPLES)
def test_matches_env_list(name):
    ours = VecEnv(partial(Replayable, EXAMPLES[name]), 5, 2)
    assert_same_run(ours, entity_gym.EnvList(partial(Named, EXAMPLES[name]), 5))


@pytest.mark.parametrize("name", ["MineSweeper-cannon", "RockPaperScissors", "TreasureHunt"])
def test_hosted_shares_match_one_vec_env(name):
    create = partial(env_list, EXAMPLES[name])
    assert_same_run(VecEnv.hosting(create, 5, 2), create(5, 0))


def test_rust_shares_match_one_rust_env():
    assert_same_run(VecEnv.hosting(rust_snakes, 7, 3), rust_snakes(7, 0), steps=60)


@pytest.mark.parametrize(("games", "processes"), [(5, 3), (2, 3)])
def test_rust_shares_with_two_agents_in_a_game_match_one_rust_env(games, processes):
    def create_share(count, first):
        return SnakeDuels(count, first // 2)

    ours = VecEnv.hosting(create_share, 2 * games, processes, agents_per_game=2)
    assert_same_run(ours, SnakeDuels(2 * games, 0), steps=60)


def test_works_under_the_metrics_wrapper():
    create = partial(Replayable, MultiSnake)
    pair = VecEnv(create, 4, 2, "spawn"), entity_gym.EnvList(create, 4)
    assert_same_run(*map(entity_gym.AddMetricsWrapper, pair))


def test_no_game_is_split_between_workers():
    envs = VecEnv.hosting(partial(env_list, MultiSnake), 10, 2, agents_per_game=2)
    salts = envs.pool.apply(lambda host: [env.history for env in host.envs], [0, 4])
    assert salts == [[0, 1, 2, 3], [4, 5, 6, 7, 8, 9]]
    assert envs.render(fill=3).tolist() == np.full((10, 2, 2, 3), 3).tolist()
    envs.close()
    with pytest.raises(ValueError, match="multiple of 2 agents, found 5"):
        VecEnv.hosting(rust_snakes, 5, 2, agents_per_game=2)


def test_a_factory_that_builds_something_else_is_an_error():
    with pytest.raises(ValueError, match="expected 4 envs in all, found 6"):
        VecEnv.hosting(lambda count, first: env_list(MultiSnake, 3), 4, 2)
    with pytest.raises(Exception, match="expected an entity-gym Environment or VecEnv"):
        VecEnv(dict, 2, 0)


def test_flags_cover_every_env_if_any_gives_them():
    mask = [[True, False, False], [False, True, False]]
    masked = observation_with(
        move={"actor_types": ["Unit"], "mask": mask}, visible={"Unit": [False, True]}
    )
    observations = iter([observation_with(), masked, observation_with()])
    envs = VecEnv(lambda: Scripted(next(observations)), 3, 0)
    batch = envs.reset(envs.obs_space())
    envs.close()
    assert list(batch.visible) == ["Unit"]
    assert batch.visible["Unit"].as_array().ravel().tolist() == [1, 1, 0, 1, 1, 1]
    found = batch.action_masks["move"].mask
    assert (found.size1().tolist(), found[1].as_array().tolist()) == ([2, 2, 2], mask)
    assert batch.action_masks["call"].mask is None


def test_misuse_leaves_the_envs_usable():
    envs = VecEnv(partial(Replayable, CherryPick), 2, 1)
    space = envs.obs_space()

    def pick(*choices):
        return {"Pick Cherry": RaggedBufferI64.from_array(np.array(choices)[..., None])}

    with pytest.raises(ValueError, match=r"call reset\(\)"):
        envs.act(pick([0], [0]), space)
    envs.reset(space)
    for actions, message in [
        (pick([0], [32]), "an index into 32 actees, found 32"),
        (pick([0], [-1]), "found -1"),
        (pick([0, 1], [0, 1]), r"expected \[1 1\] choices, one per actor, found \[2 2\]"),
        (pick([0]), r"found \[1\]"),
        ({}, r"found \[0 0\]"),
        ({"Pick": None}, "expected actions among"),
    ]:
        with pytest.raises(ValueError, match=message):
            envs.act(actions, space)
    with pytest.raises(ValueError, match="the envs' own"):
        envs.act(pick([0], [0]), entity_gym.ObsSpace())
    assert envs.act(pick([0], [31]), space).features["Cherry"].size1().tolist() == [31, 31]
    assert envs.render(fill=7).tolist() == np.full((2, 2, 2, 3), 7).tolist()
    envs.close()


def test_an_action_without_actors_may_be_left_out():
    envs = VecEnv(NotHotdog, 2, 0)
    envs.reset(envs.obs_space())
    choices = RaggedBufferI64.from_array(np.zeros((2, 1, 1), int))
    assert envs.act({"classify": choices}, envs.obs_space()).done.all()
    envs.close()
