"""The protocols of turn-based games, as a `Pool` shows them."""

from functools import partial

import numpy as np
import pettingzoo
import pyspiel
import pytest
from gymnasium import spaces
from mpe2 import simple_spread_v4
from shimmy.openspiel_compatibility import OpenSpielCompatibilityV0

import rollout
from rollout.drivers import TurnsDriver
from rollout.runs.random_policy import policy_for
from tests.support.games import (
    Move,
    Scramble,
    assert_as_serial,
    assert_as_serial_across_a_restart,
    choose,
    moves_in,
    plain,
    policy,
)

tic_tac_toe = partial(pettingzoo.make, "aec", "classic/tictactoe_v3")


def collect(make, steps, act=policy, **options):
    with rollout.Pool(make, 1, num_workers=0, seed=[7], **options) as pool:
        act = act or policy_for(pool.observation_space, pool.action_space, 0)
        collector = rollout.Collector(pool, act)
        return rollout.concat([collector.collect(steps=each) for each in (3, steps - 3)])


def test_a_batch_has_the_mover_and_outcomes_come_at_the_next_turn():
    with rollout.Pool(tic_tac_toe, 1) as pool:
        batch, seen = pool.recv(), []
        for move in (0, 3, 1, 4, 2):
            pool.send([move])
            batch = pool.recv()
            ends = batch.outcomes
            seen.append((batch.agent.tolist(), ends.agent_ids, ends.reward.tolist()))
    first, second = "player_1", "player_2"
    assert seen == [
        ([1], [], []),
        ([0], [first], [0]),
        ([1], [second], [0]),
        ([0], [first], [0]),
        ([0], [first, second], [1, -1]),
    ]
    assert ends.episode_over.all()
    assert batch.first.all()


def test_a_reset_cuts_the_idle_player_too():
    with rollout.Pool(tic_tac_toe, 1, num_workers=0) as pool:
        start = pool.recv()
        pool.send([4])
        pool.recv()
        pool.reset()
        cut = pool.recv().cut
    assert sorted(cut) == [(0, 0), (0, 1)]
    assert (cut.obs["observation"][cut.agent == 0] == start.obs["observation"]).all()


def test_every_players_role_is_known_before_its_first_move():
    with rollout.Pool(tic_tac_toe, 1, num_workers=0, roles=lambda env_id, name: name) as pool:
        assert list(pool.action_space) == ["player_1", "player_2"]
        assert [len(batch) for batch in pool.recv().values()] == [1, 0]


def test_an_illegal_move_ends_a_game_whose_other_player_never_moved():
    class Blocked(pettingzoo.utils.BaseWrapper):
        def observe(self, agent):
            return super().observe(agent) | {"action_mask": np.zeros(9, np.int8)}

    def make():
        return pettingzoo.utils.TerminateIllegalWrapper(Blocked(tic_tac_toe().unwrapped), -1)

    with rollout.Pool(make, 1, num_workers=0) as pool:
        pool.recv()
        pool.send([0])
        batch = pool.recv()
    assert (batch.outcomes.agent_ids, batch.outcomes.reward.tolist()) == (["player_1"], [-1])
    assert (batch.unplayed.agent_ids, batch.unplayed.step.tolist()) == (["player_2"], [0])


def test_the_turn_based_form_of_a_parallel_env_gives_the_same_transitions():
    act = lambda batch: (batch.step + batch.agent) % 5  # noqa: E731
    turns = collect(simple_spread_v4.env, 3 * 25, act)
    together = collect(simple_spread_v4.parallel_env, 25, act)
    assert (turns.obs == together.obs).all()
    assert (turns.next_obs == together.next_obs).all()
    assert np.allclose(turns.reward, together.reward)
    assert (turns.truncated == together.truncated).all()


@pytest.mark.parametrize("make", [tic_tac_toe, Scramble], ids=["in the obs", "in the info"])
def test_the_random_policy_plays_every_legal_move_and_no_other(make):
    data = collect(make, 300, None)  # Scramble raises on an illegal move
    assert len(set(data.action[data.step == 0].tolist())) == make().action_space("player_1").n
    if isinstance(data.obs, dict):
        assert data.obs["action_mask"][np.arange(len(data)), data.action].all()


@pytest.mark.parametrize("as_tuple", [False, True])
def test_the_random_policy_takes_masks_of_several_choices(as_tuple):
    masks = np.tile([0, 1, 1, 0, 0, 0, 0], (50, 1))
    batch = rollout.Batch.of(env_id=range(50), life=np.arange(50), step=np.zeros(50, int))
    batch.obs = {"action_mask": tuple(np.split(masks, [3, 5], 1)) if as_tuple else masks}
    observed = spaces.Dict({"action_mask": spaces.Space()})
    actions = policy_for(observed, spaces.MultiDiscrete([3, 2, 2], start=[10, 0, 5]), 0)(batch)
    assert set(map(tuple, actions.tolist())) == {(11, 0, 5), (12, 0, 5)}
    with pytest.raises(rollout.ConfigError, match="action_mask of 4 flags"):
        policy_for(observed, spaces.Discrete(4), 0)(batch)


def test_an_openspiel_game_gives_the_transitions_of_its_own_loop():
    game = pyspiel.load_game("mancala")  # where players often move twice
    state, waiting, expected, steps = game.new_initial_state(), {}, [], [0, 0]

    def close(player):
        mask = np.int8(state.legal_actions_mask(player) or [0] * game.num_distinct_actions())
        obs = {"observation": np.float32(state.observation_tensor(player)), "action_mask": mask}
        if player in waiting:
            reward = state.returns()[player]
            expected.append(Move(*waiting[player], reward, plain(obs), state.is_terminal(), False))
        return obs

    while not state.is_terminal():
        action = choose(obs := close(player := state.current_player()), None)
        waiting[player] = sum(steps), f"player_{player}", steps[player], plain(obs), action
        steps[player] += 1
        state.apply_action(action)
    close(0), close(1)
    data = collect(partial(pyspiel.load_game, "mancala"), sum(steps))
    assert moves_in(data, 0) == sorted(expected, key=lambda move: move.t)
    assert (np.diff(data.agent) == 0).any()


@pytest.mark.parametrize("name", ["leduc_poker", "goofspiel(num_cards=4)", "matrix_rps"])
def test_openspiels_chance_and_joint_moves_follow_the_seed_and_sum_to_zero(name):
    one, other = (collect(partial(pyspiel.load_game, name), 60, None) for _ in range(2))
    assert plain(one.obs) == plain(other.obs)
    assert one.episodes.returns.any()
    assert one.episodes.returns.sum() == one.reward.sum() == 0


def test_an_illegal_move_in_openspiel_is_an_error():
    with pytest.raises(rollout.EnvError, match="expected a legal move of player_1"):
        collect(partial(pyspiel.load_game, "tic_tac_toe"), 4, lambda batch: [0])


def test_shimmy_gives_the_games_own_rewards():
    class PaysOnce(OpenSpielCompatibilityV0):
        def last(self):
            obs, _, *rest = super().last()
            return obs, self.game_state.returns()[int(self.agent_selection[-1])], *rest

    data = collect(partial(OpenSpielCompatibilityV0, game_name="connect_four"), 60)
    assert_as_serial(data, partial(PaysOnce, game_name="connect_four"), [7], 60)
    assert set(data.episodes.returns) == {-1, 1}
    game = {"game_name": "connect_four"}
    assert_as_serial_across_a_restart(
        partial(OpenSpielCompatibilityV0, **game), 30, oracle=partial(PaysOnce, **game)
    )


def test_shimmy_pays_a_joint_move_once():
    make = partial(OpenSpielCompatibilityV0, game_name="markov_soccer", config={"horizon": 500})
    data = collect(make, 400, None)
    assert set(data.episodes.returns) == {-1, 1}


class Relay(TurnsDriver):
    """One agent moves three times. The other is paid meanwhile, moves once, and ends unseen."""

    _fixed_spaces = spaces.Discrete(9), spaces.Discrete(2)

    def reset(self, seed, options):
        self.script = [
            ({"a": 1}, {"a": 1, "b": 10}, {}, {}, None),
            ({}, {"a": 2}, {}, {}, None),  # nobody's turn
            ({"b": 2}, {"b": 20}, {}, {}, None),
            ({"a": 3}, {"b": 30}, {}, {}, {"a": {"late": True}}),
            ({"a": 4}, {"a": 3, "b": 40}, {"b": True}, {"a": True}, None),
        ]
        return {"a": 0}, {"b": 5}, {}, {}, None

    def step(self, action):
        return self.script.pop(0)


def test_a_driver_of_ones_own_says_who_waits():
    data = collect(lambda: Relay(None), 4, lambda batch: [0])
    assert data.agent.tolist() == [1, 1, 0, 1]
    assert data.obs.tolist() == [0, 1, 2, 3]
    assert data.next_obs.tolist() == [1, 3, 2, 4]
    assert data.reward.tolist() == [1, 2, 105, 3]
    assert data.bootstrap.obs.tolist() == [4]


def test_games_that_never_come_to_a_move_are_an_error():
    class Over(Relay):
        def reset(self, seed, options):
            return {}, {"a": 1}, {"a": True}, {}, None

    with pytest.raises(rollout.EnvError, match="games in a row without one"):
        collect(lambda: Over(None), 4)
