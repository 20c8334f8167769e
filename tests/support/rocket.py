from rlgym.api import RLGym
from rlgym.rocket_league import action_parsers, done_conditions, reward_functions, state_mutators
from rlgym.rocket_league.obs_builders import DefaultObs
from rlgym.rocket_league.sim import RocketSimEngine


def match():
    """2v2 on RocketSim, with episodes of 30 steps."""
    return RLGym(
        state_mutator=state_mutators.MutatorSequence(
            state_mutators.FixedTeamSizeMutator(blue_size=2, orange_size=2),
            state_mutators.KickoffMutator(),
        ),
        obs_builder=DefaultObs(zero_padding=None),
        action_parser=action_parsers.RepeatAction(action_parsers.LookupTableAction(), repeats=8),
        reward_fn=reward_functions.CombinedReward(
            (reward_functions.GoalReward(), 10.0), (reward_functions.TouchReward(), 0.1)
        ),
        termination_cond=done_conditions.GoalCondition(),
        truncation_cond=done_conditions.TimeoutCondition(timeout_seconds=2),
        transition_engine=RocketSimEngine(),
    )
