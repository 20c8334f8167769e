"""Rocket League self-play: blue learns by policy gradient against an older copy of itself.

Needs `pip install "rlgym[rl-sim]"`, and so NumPy 1.
"""

import numpy as np
from rlgym.api import RewardFunction, RLGym
from rlgym.rocket_league import action_parsers, done_conditions, state_mutators
from rlgym.rocket_league.obs_builders import DefaultObs
from rlgym.rocket_league.sim import RocketSimEngine

import rollout


class TowardsBall(RewardFunction):
    def reset(self, agents, initial_state, shared_info):
        pass

    def get_rewards(self, agents, state, is_terminated, is_truncated, shared_info):
        def speed(car):
            way = state.ball.position - car.position
            return car.linear_velocity @ way / np.linalg.norm(way)

        return {agent: speed(state.cars[agent].physics) / 2300 for agent in agents}


def make_match():
    return RLGym(
        state_mutator=state_mutators.MutatorSequence(
            state_mutators.FixedTeamSizeMutator(blue_size=2, orange_size=2),
            state_mutators.KickoffMutator(),
        ),
        obs_builder=DefaultObs(zero_padding=2),
        action_parser=action_parsers.RepeatAction(action_parsers.LookupTableAction(), repeats=8),
        reward_fn=TowardsBall(),
        termination_cond=done_conditions.GoalCondition(),
        truncation_cond=done_conditions.TimeoutCondition(timeout_seconds=2),
        transition_engine=RocketSimEngine(),
    )


def side(env_id, agent):
    return "learner" if agent.startswith("blue") else "opponent"


def softmax_policy(weights, rng):
    def policy(batch):
        logits = batch.obs @ weights
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        actions = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        return rollout.Act(actions[:, None], extras={"chances": chances})

    return policy


rng = np.random.default_rng(0)
with rollout.Pool(make_match, num_envs=8, seed=0, roles=side) as pool:
    [inputs], [choices] = pool.observation_space["learner"].shape, pool.action_space["learner"].nvec
    weights, older = np.zeros((2, inputs, choices))
    policies = {"learner": softmax_policy(weights, rng), "opponent": softmax_policy(older, rng)}
    collector = rollout.Collector(pool, policies, record=["learner"])
    for update in range(5):
        data = collector.collect(steps=120)["learner"]
        older[:] = weights
        no_values = np.zeros(len(data)), np.zeros(len(data.bootstrap))
        returns, _ = rollout.gae(data, *no_values, gamma=0.9, lam=1)
        advantages = (returns - returns.mean()) / returns.std()
        surprise = np.eye(choices)[data.action[:, 0]] - data.extras["chances"]
        weights += data.obs.T @ (advantages[:, None] * surprise) / len(data)
        print(f"update {update}: {len(data)} transitions, mean reward {data.reward.mean():.3f}")
