import pytest

import rollout


@pytest.mark.parametrize("env", ["MineSweeper", "CherryPick", "Xor"])
def test_random_actions_for_entity_envs_do_not_depend_on_the_workers(env):
    def summary(workers):
        document = {
            "seed": 0,
            "env": {"factory": f"entity_gym.examples:{env}"},
            "pool": {"num_envs": 1, "num_workers": workers},
            "collect": {"total_steps": 1500},
        }
        return rollout.run(rollout.Config.from_dict(document))

    inline, apart = summary(0), summary(1)
    assert inline.episodes == apart.episodes > 5
    assert inline.mean_return == apart.mean_return != 0
