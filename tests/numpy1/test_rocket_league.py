import subprocess
import sys

import gym
import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout.drivers.protocols import from_gym
from tests import ROOT
from tests.support import agents
from tests.support.rocket import match


@pytest.mark.parametrize("roles", [None, lambda env_id, agent: agent.partition("-")[0]])
@pytest.mark.parametrize("through", [agents.pool_rows, agents.collector_rows])
def test_rocketsim_matches_a_serial_run(through, roles):
    act, seeds = agents.by_digest(90, (1,)), [1, 2]
    expected = agents.serial_rows(agents.play_rlgym, match, seeds, act, 70)
    assert sum(row.truncated for row in expected) == 2 * 2 * 4
    with rollout.Pool(match, 2, num_workers=2, seed=seeds, roles=roles) as pool:
        assert through(pool, act, 70) == expected


def test_a_game_state_from_one_env_starts_another():
    with rollout.Pool(match, 2, seed=0, probe=lambda env: env.state) as pool:
        for _ in range(10):
            pool.send(np.full((len(pool.recv(wait_all=True)), 1), 20))
        state = pool.recv(wait_all=True).probes[0]
        pool.set_state(1, state)
        batch = pool.recv()
    assert (agents.plain(batch.env_id), batch.first.all()) == ([1] * 4, True)
    for agent, car in batch.probes[1].cars.items():
        assert car.physics.position == pytest.approx(state.cars[agent].physics.position, abs=0.01)


def test_the_self_play_example_runs():
    example = ROOT / "examples" / "rocket_league_self_play.py"
    run = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("mean reward") == 5


class OldLineup(agents.Lineup, gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,), np.float64)
    action_space = gym.spaces.Discrete(4)


@pytest.mark.parametrize("make_env", [OldLineup, lambda: gym.Wrapper(OldLineup())])
def test_a_list_style_match_of_the_old_gym_matches_a_serial_run(make_env):
    act = agents.by_digest(4)
    expected = agents.serial_rows(agents.play_lists, OldLineup, [1], act, 30)
    with rollout.Pool(make_env, 1, seed=[1]) as pool:
        assert pool.observation_space == spaces.Box(0, 1, (2,), np.float64)
        assert agents.collector_rows(pool, act, 30) == expected


def test_old_spaces_become_gymnasium_spaces():
    def nested(s):
        parts = s.Discrete(3, start=-1), s.MultiDiscrete([2, 5]), s.MultiBinary(4)
        return s.Dict(box=s.Box(0, 9, (2, 3), np.uint8), parts=s.Tuple(parts))

    assert from_gym(nested(gym.spaces)) == nested(spaces)
