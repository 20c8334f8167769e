"""Entity envs for tests, and a serial oracle that is built on entity-gym's own `EnvList`."""

import os
import random
import zlib
from functools import partial

import numpy as np
from entity_gym.env import (
    CategoricalActionMask,
    CategoricalActionSpace,
    Entity,
    Environment,
    EnvList,
    GlobalCategoricalActionMask,
    GlobalCategoricalActionSpace,
    Observation,
    ObsSpace,
    SelectEntityActionMask,
    SelectEntityActionSpace,
    VecCategoricalActionMask,
    VecEnv,
    VecObs,
)
from entity_gym.env.env_list import action_index_to_actions
from entity_gym.env.vec_env import batch_obs
from entity_gym.examples import ENV_REGISTRY, Count, MineSweeper, MultiSnake
from ragged_buffer import RaggedBufferI64

from rollout._tree import Ragged
from rollout.drivers.entity_gym import random_actions

EXAMPLES = ENV_REGISTRY | {
    "MineSweeper-cannon": partial(MineSweeper, orbital_cannon=True, cooldown_period=0),
    "MultiSnake-4": partial(MultiSnake, num_snakes=4),
    "Count-3": partial(Count, 3),
}


class Replayable(Environment):
    """Seeds the global generators from its own history, so its neighbours do not affect it."""

    def __init__(self, create, salt=0):
        self.inner, self.history = create(), salt

    def obs_space(self):
        return self.inner.obs_space()

    def action_space(self):
        return self.inner.action_space()

    def reset(self):
        self._seed("reset")
        return self.inner.reset()

    def act(self, actions):
        self._seed(sorted(actions.items()))
        observation = self.inner.act(actions)
        observation.metrics = {"history": self.history % 100}
        return observation

    def render(self, fill=0):
        return np.full((2, 2, 3), fill, np.uint8)

    def _seed(self, event):
        self.history = zlib.crc32(repr(event).encode(), self.history)
        random.seed(self.history)
        np.random.seed(self.history)


class Named(Replayable):
    """Gives every entity an id. entity-gym's indices skip those without, as in FloorIsLava."""

    def reset(self):
        return self._named(super().reset())

    def act(self, actions):
        return self._named(super().act(actions))

    def _named(self, observation):
        for name, values in observation.features.items():
            observation.ids.setdefault(name, [object() for _ in values])
        return observation


class Mortal(Replayable):
    """Ends its process at its third step, unless `marker` shows that one has done so before."""

    def __init__(self, create, marker):
        super().__init__(create)
        self.marker, self.steps = marker, 0

    def act(self, actions):
        self.steps += 1
        if self.steps == 3 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        return super().act(actions)


class Scripted(Environment):
    """Shows these observations in turn, and then the last for ever. Keeps the actions it gets."""

    def __init__(self, *script):
        self.script, self.received = list(script), []

    def obs_space(self):
        # Not in alphabetical order, since the declared one counts.
        return ObsSpace(
            entities={"Wall": Entity(["x"]), "Unit": Entity(["x", "y"]), "Flag": Entity([])}
        )

    def action_space(self):
        return {
            "move": CategoricalActionSpace(["left", "stay", "right"]),
            "aim": SelectEntityActionSpace(),
            "call": GlobalCategoricalActionSpace(["fold", "raise"]),
        }

    def reset(self):
        return self.script.pop(0) if len(self.script) > 1 else self.script[0]

    def act(self, actions):
        self.received.append(actions)
        return self.reset()


def observation_with(move=None, aim=None, call=None, **changes):
    """Three walls without ids, two units, and a flag that has only an id."""
    fields = {
        "features": {"Unit": [(1, 2), (3, 4)], "Wall": [[7], [8], [9]]},
        "ids": {"Flag": ["flag"], "Unit": ["a", "b"]},
        "actions": {
            "move": CategoricalActionMask(**move or {"actor_types": ["Unit"]}),
            "aim": SelectEntityActionMask(
                **aim or {"actor_ids": ["b"], "actee_ids": ["flag", "a"]}
            ),
            "call": GlobalCategoricalActionMask(call),
        },
    }
    return Observation(**{"done": False, "reward": 0.0} | fields | changes)


def replayables(create, count, first=0):
    return [partial(Replayable, create, salt) for salt in range(first, first + count)]


def env_list(create, count, first=0):
    factories = iter(replayables(create, count, first))
    return EnvList(lambda: next(factories)(), count)


def rust_snakes(count, first):
    from entity_gym_rs import RustVecEnv, multisnake

    return RustVecEnv(multisnake(count, 1, first_env_index=first, num_snakes=2))


class SnakeDuels(VecEnv):
    """The Rust games with an agent for each snake. entity-gym-rs ships none with several agents.

    As in its own, a game's agents are neighbouring envs, and game `i` has the seed `first + i`.
    """

    def __init__(self, count, first):
        assert count % 2 == 0
        self.games = rust_snakes(count // 2, first)

    def obs_space(self):
        return self.games.obs_space()

    def action_space(self):
        return self.games.action_space()

    def __len__(self):
        return 2 * len(self.games)

    def reset(self, obs_space):
        return self.by_agent(self.games.reset(obs_space))

    def act(self, actions, obs_space):
        pairs = np.full(len(self.games), 2)
        moves = RaggedBufferI64.from_flattened(actions["move"].as_array(), pairs)
        return self.by_agent(self.games.act({"move": moves}, obs_space))

    def render(self, **kwargs):
        raise NotImplementedError

    def by_agent(self, obs):
        game, ones = np.arange(len(self)) // 2, np.ones(len(self), np.int64)
        heads = RaggedBufferI64.from_flattened(obs.action_masks["move"].actors.as_array(), ones)
        features = {name: entities[game] for name, entities in obs.features.items()}
        offers = {"move": VecCategoricalActionMask(heads, None)}
        return VecObs(features, {}, offers, obs.reward[game], obs.done[game], obs.metrics)


def policy_for(pool, seed=0):
    rng = np.random.default_rng(seed)
    return lambda batch: random_actions(
        batch.obs, pool.action_space, lambda rows, _: rng.random(len(rows))
    )


def plain(row):
    """One of our rows, or an action, as lists."""
    if isinstance(row, dict):
        return {key: plain(value) for key, value in row.items()}
    return row.tolist()


def plain_rows(env, batch):
    """What our rows should hold for a `VecObs`, as lists."""
    rows = []
    for index in range(len(batch.reward)):
        own = {name: buffer[index].as_array().tolist() for name, buffer in batch.features.items()}
        row = {"global": own.pop("__global__", [[]])[0], "entities": own, "actions": {}}
        row["visible"] = {name: [True] * len(values) for name, values in own.items()}
        for name, buffer in batch.visible.items():
            row["visible"][name] = buffer[index].as_array().ravel().tolist()
        for name, space in env.action_space().items():
            offer = batch.action_masks[name]
            actors, actees = offer.actors[index].as_array().ravel().tolist(), []
            if isinstance(space, SelectEntityActionSpace):
                actees = offer.actees[index].as_array().ravel().tolist()
                mask = [True] * len(actors) * len(actees)
            elif offer.mask is None or not actors:
                mask = [[True] * len(space)] * len(actors)
            else:
                mask = offer.mask[index].as_array().tolist()
            row["actions"][name] = {"actors": actors, "actees": actees, "mask": mask}
        rows.append(row)
    return rows


def buffers(actions):
    """A batch of our actions, as entity-gym takes them."""
    return {
        name: RaggedBufferI64.from_flattened(choices.values[:, None], choices.lengths)
        if isinstance(choices, Ragged)
        else RaggedBufferI64.from_array(choices[:, None, None])
        for name, choices in actions.items()
    }


class Serial:
    """One env, stepped by entity-gym's own functions."""

    def __init__(self, env):
        self.env = env
        self.spaces = env.obs_space(), env.action_space()
        self.last = env.reset()

    def row(self, observation):
        # entity-gym cannot batch the empty list that is the mask of no actors.
        for offer in observation.actions.values():
            if isinstance(offer.mask, list) and not offer.mask:
                offer.mask = None
        return plain_rows(self.env, batch_obs([observation], *self.spaces))[0]

    def step(self, action):
        """The transition that a batch of one action leads to."""
        before = self.row(self.last)
        after = self.env.act(action_index_to_actions(*self.spaces, buffers(action), self.last))
        transition = before, float(after.reward), after.done, self.row(after)
        self.last = self.env.reset() if after.done else after
        return transition
