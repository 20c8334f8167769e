"""A reset's seed and options reach an env that takes them, and never vanish in silence."""

import pytest

import rollout
from rollout.drivers.lists import ListsDriver
from tests.support.agents import Lineup, Relay


class Levels(Lineup):
    def reset(self, options=None):
        self.options = options
        return super().reset()


class Seeded(Levels):
    def reset(self, seed=None, options=None):
        self.last_seed = seed
        return super().reset(options)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("make", [lambda: Levels([2]), lambda: ListsDriver(Seeded([2]))])
def test_a_match_gets_the_options_that_it_takes(make, first):
    with rollout.Pool(make, num_workers=0) as pool:
        if not first:
            pool.recv()
        pool.reset(options={"level": 2})
        assert len(pool.recv()) == 2
        assert pool.get_attr("options") == [{"level": 2}]


def test_a_match_gets_the_seed_that_it_takes():
    with rollout.Pool(lambda: ListsDriver(Seeded()), num_workers=0, seed=[7]) as pool:
        pool.recv()
        assert pool.get_attr("last_seed") == [7]


@pytest.mark.parametrize("make", [Lineup, Relay])
def test_a_match_that_takes_no_options_warns_and_is_reset(make):
    with rollout.Pool(make, num_workers=0) as pool:
        pool.recv()
        with pytest.warns(UserWarning, match="the options are ignored"):
            pool.reset(options={"level": 2})
            assert pool.recv().first.all()


def poker():
    import pyspiel

    return pyspiel.load_game("kuhn_poker")


def car_on_hill():
    from mushroom_rl.environments import CarOnHill

    return CarOnHill()


@pytest.mark.parametrize("make", [poker, pytest.param(car_on_hill, marks=pytest.mark.late)])
def test_other_envs_refuse_options(make):
    with rollout.Pool(make, num_workers=0) as pool:
        pool.recv()
        with pytest.raises(rollout.EnvError, match="the env takes none"):
            pool.reset(options={"level": 2})
            pool.recv()
