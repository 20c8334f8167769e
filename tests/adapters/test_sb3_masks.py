from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported

import rollout
from rollout.adapters.sb3 import VecEnv, VecMonitor, skip_padding
from tests.support.adapter_envs import Duel, Lineups, Teams


def legal(code, t):
    """Five of 50 actions, other ones for each agent and step."""
    return np.arange(50) % 10 == (int(code) + 3 * int(t)) % 10


class Strict(Lineups):
    def mask(self, name):
        return legal(ord(name), self.t)

    def step(self, actions):
        assert all(self.mask(name)[action] for name, action in actions.items())
        return super().step(actions)


class ByName(Strict):
    def action_masks(self):
        return {name: self.mask(name).tolist() for name in reversed(self.possible_agents)}


class ByLiving(Strict):
    def action_masks(self):
        return [self.mask(name) for name in self.agents]


class ByPossible(Strict):
    def action_masks(self):
        everyone = len(self.agents) == len(self.possible_agents)
        return np.int8([*map(self.mask, self.agents if everyone else self.possible_agents)])


class ByArgument(Strict):
    def action_masks(self, agent):
        return self.mask(agent)


class InObservation(Strict):
    _observations = spaces.Dict({**Lineups._observations, "action_mask": spaces.MultiBinary(50)})

    def observe(self, names):
        seen = super().observe(names)
        return {name: seen[name] | {"action_mask": np.int8(self.mask(name))} for name in names}


class InInfo(Strict):
    def with_masks(self, *rest_and_infos):
        *rest, infos = rest_and_infos
        return *rest, {name: {"action_mask": self.mask(name)} for name in infos}

    def reset(self, seed=None, options=None):
        return self.with_masks(*super().reset(seed, options))

    def step(self, actions):
        return self.with_masks(*super().step(actions))


KINDS = [ByName, ByLiving, ByPossible, ByArgument, InObservation, InInfo]
lineups = st.lists(st.sampled_from("abcd"), min_size=1, unique=True).map("".join)
matches = st.lists(st.lists(lineups, min_size=1, max_size=4), min_size=1, max_size=3)


def build(env_fns, num_workers=0):
    return closing(VecEnv(env_fns, num_workers=num_workers, padding=True))


@settings(max_examples=60)
@given(st.sampled_from(KINDS), st.lists(matches, min_size=1, max_size=3))
def test_masks_follow_agents_that_die_join_and_return(kind, scripts):
    with build([partial(kind, *episodes) for episodes in scripts]) as envs:
        assert is_masking_supported(envs)
        obs = envs.reset()
        for _ in range(8):
            masks = get_action_masks(envs)
            rows = zip(obs["who"], envs.active, strict=True)
            expected = [legal(*who) if active else np.ones(50, bool) for who, active in rows]
            np.testing.assert_array_equal(masks, expected, strict=True)
            np.testing.assert_array_equal(envs.env_method("action_masks", indices=-1), masks[-1:])
            obs, *_ = envs.step(masks.argmax(1))


@pytest.mark.parametrize(("kind", "num_workers"), [(ByName, 2), (InObservation, 0), (InInfo, 0)])
def test_maskable_ppo_plays_and_learns_under_each_agent_s_mask(kind, num_workers):
    torch.set_num_threads(1)
    env_fns = [partial(kind, ["ab", "b", "cb", "c"]), partial(kind, ["dab"], ["a", "a"])]
    with build(env_fns, num_workers) as envs:
        model = MaskablePPO("MultiInputPolicy", envs, n_steps=16, batch_size=16, n_epochs=1, seed=0)
        skip_padding(model).learn(2 * 16 * envs.num_envs)
        returns, _ = evaluate_policy(model, VecMonitor(envs), 6, return_episode_rewards=True)
    assert len(returns) == 6
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    (batch,) = model.rollout_buffer.get()
    assert batch.action_masks.tolist() == [
        legal(*who).tolist() for who in batch.observations["who"]
    ]


class Cars(Teams):
    action_space = spaces.MultiDiscrete([2, 3])

    def action_masks(self):
        return self.bare([(np.eye(2)[car % 2], np.eye(3)[car]) for car in range(self.size)])


def test_masks_of_a_list_style_match_with_several_choices_for_each_agent():
    with build([partial(Cars, [1]), partial(Cars, [3, 2])]) as envs:
        envs.reset()
        first, second = [1, 0, 1, 0, 0], [0, 1, 0, 1, 0]
        assert get_action_masks(envs).tolist() == [first, first, second, [1] * 5]


class Given(Duel):
    def __init__(self, masks):
        self.masks = masks

    def action_masks(self):
        return self.masks


@pytest.mark.parametrize(
    ("masks", "problem"),
    [
        ({"blue": [1] * 5}, r"a mask for agent 'orange', found some for \['blue'\]"),
        ({"blue": [1] * 5, "orange": [1] * 10}, "5 flags for agent 'orange', found 10"),
        (np.ones((3, 5)), "5 flags for agent 'blue', found 15"),
    ],
)
def test_a_mask_that_does_not_fit_is_an_error_that_loses_nothing(masks, problem):
    with build([partial(Given, masks)]) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=problem):
            get_action_masks(envs)
        envs.set_attr("masks", np.eye(5)[:2])
        envs.step_async(np.zeros((2, 1), int))
        with pytest.raises(rollout.UsageError, match="a step is pending"):
            get_action_masks(envs)
        envs.step_wait()
        assert get_action_masks(envs).argmax(1).tolist() == [0, 1]


def test_a_match_without_masks_says_so():
    with build([Duel]) as envs:
        assert not is_masking_supported(envs)
        with pytest.raises(AttributeError, match="action_masks"):
            get_action_masks(envs)
