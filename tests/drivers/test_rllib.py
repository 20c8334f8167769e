"""RLlib's `MultiAgentEnv`. Importing it starts no Ray."""

import random

import gymnasium
import numpy as np
import pytest

import rollout

pytestmark = pytest.mark.late


def test_agents_that_act_together_and_end_apart_are_as_their_own_envs():
    from ray.rllib.env.multi_agent_env import make_multi_agent

    def make():
        return make_multi_agent(lambda _: gymnasium.make("CartPole-v1"))({"num_agents": 2})

    with rollout.Pool(make, 1, num_workers=0, seed=[5]) as pool:
        data = rollout.Collector(pool, lambda batch: batch.agent * batch.step % 2).collect(steps=80)
    assert len(set(data.episodes.lengths[:2])) == 2
    for agent in (0, 1):
        env, rows = gymnasium.make("CartPole-v1"), data[data.agent == agent]
        obs, _ = env.reset(seed=5)
        for row in range(len(rows)):
            assert (rows.obs[row] == obs).all()
            obs, reward, terminated, _, _ = env.step(rows.action[row])
            assert (rows.next_obs[row] == obs).all()
            assert (rows.reward[row], rows.terminated[row]) == (reward, terminated)
            obs = env.reset()[0] if terminated else obs


def test_a_time_limit_ends_the_player_who_waits_on_its_last_observation():
    from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe

    with rollout.Pool(lambda: gymnasium.wrappers.TimeLimit(TicTacToe(), 3), 1) as pool:
        data = rollout.Collector(pool, lambda batch: batch.step * 2 + batch.agent).collect(steps=3)
    assert data.truncated.tolist() == [False, True, True]
    assert not data.terminated.any()
    assert (data.next_obs[2] == data.obs[2]).all()


@pytest.mark.parametrize("made_by_gymnasium", [False, True])
def test_turns_give_the_transitions_of_rllibs_own_episodes(made_by_gymnasium):
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe

    class Seeded(TicTacToe):
        def reset(self, *, seed=None, options=None):
            random.seed(0)
            return super().reset()

    def make():
        return gymnasium.wrappers.OrderEnforcing(Seeded()) if made_by_gymnasium else Seeded()

    moves = [0, 0, 3, 4, 4, 1, 6]  # two are fouls
    env, episode = Seeded(), MultiAgentEpisode()
    episode.add_env_reset(observations=(obs := env.reset()[0]))
    for move in moves:
        obs, rewards, terminated, truncated, _ = env.step(actions := dict.fromkeys(obs, move))
        episode.add_env_step(obs, actions, rewards, terminateds=terminated, truncateds=truncated)
    assert episode.is_terminated

    script = iter(moves)
    with rollout.Pool(make, 1, num_workers=0) as pool:
        data = rollout.Collector(pool, lambda _: [next(script)]).collect(steps=episode.env_t)
    for agent, name in enumerate(env.agents):
        own, rows = episode.agent_episodes[name], data[data.agent == agent]
        assert rows.reward.tolist() == own.get_rewards()
        assert rows.action.tolist() == own.get_actions()
        assert np.array_equal([*rows.obs, rows.next_obs[-1]], own.get_observations())
        assert rows.terminated.tolist() == [False] * (len(own) - 1) + [True]
