"""Each agent's own action mask, for MaskablePPO. Workers load this, so it must not import SB3."""

from collections.abc import Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from gymnasium import spaces

from rollout import _tree as tree
from rollout._data.batch import Batch
from rollout._pool.pool import Pool
from rollout.drivers import attributes

METHOD = "action_masks"  # what sb3-contrib calls
_KEY = "action_mask"  # where PettingZoo has it, in an observation or an info


class AgentMasks:
    """From the matches' method if they have one, or else from observations or infos."""

    def __init__(self, pool: Pool, first: Batch) -> None:
        self._pool = pool
        self._by_method = all(pool.apply(partial(attributes.has_attr, path=METHOD)))
        self.exist = self._by_method or any(mask is not None for mask in _shown(first))

    def of(self, batch: Batch) -> np.ndarray:
        """A mask for each row of the latest batch. An agent that shows none may take any action."""
        size, matches = _mask_size(self._pool.action_space), batch.env_id.tolist()
        lineups: dict[int, list[Any]] = {}
        for match, agent in zip(matches, batch.agent_ids, strict=True):
            lineups.setdefault(match, []).append(agent)
        if self._by_method:
            jobs = [partial(_from_method, agents, size) for agents in lineups.values()]
            return np.concatenate(self._pool.apply(jobs, list(lineups)))
        masks = np.ones((len(batch), size), bool)
        for row, shown in enumerate(_shown(batch)):
            if shown is not None:
                masks[row] = _own_mask(shown, batch.agent_ids[row], size, lineups[matches[row]])
        return masks


def _shown(batch: Batch) -> list[Any]:
    if isinstance(batch.obs, dict) and _KEY in batch.obs:
        return [tree.take(batch.obs[_KEY], row) for row in range(len(batch))]
    return batch.infos.values(_KEY, None)


def _mask_size(space: spaces.Space) -> int:
    """How many flags sb3-contrib takes for one action."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    if isinstance(space, spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    raise TypeError(f"expected a discrete action space for masks, found {space}")


def _from_method(agents: list[Any], size: int, env: Any) -> list[np.ndarray]:
    """The masks of `agents`, which are all that act in this match."""
    method = attributes.get_attr(env, METHOD)
    parameters = signature(method).parameters.values()
    if any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters):
        return [_own_mask(method(agent), agent, size) for agent in agents]
    names = [name for name in ("agents", "possible_agents") if attributes.has_attr(env, name)]
    declared = [attributes.get_attr(env, name) for name in names]
    lineups = [each for each in (*declared, agents) if isinstance(each, list | tuple)]
    masks = method()
    return [_own_mask(masks, agent, size, *lineups) for agent in agents]


def _own_mask(masks: Any, agent: Any, size: int, *lineups: Sequence[Any]) -> np.ndarray:
    """From one mask, a dict of them by agent, or one for each agent of a lineup, in its order."""
    if isinstance(masks, Mapping):
        if agent not in masks:
            raise ValueError(f"expected a mask for agent {agent!r}, found some for {list(masks)}")
        return _own_mask(masks[agent], agent, size)
    flags = _flat(masks)
    if len(flags) == size:
        return flags
    for lineup in lineups:
        if len(flags) == len(lineup) * size and agent in lineup:
            return flags.reshape(-1, size)[lineup.index(agent)]
    raise ValueError(f"expected a mask of {size} flags for agent {agent!r}, found {len(flags)}")


def _flat(masks: Any) -> np.ndarray:
    """The parts of a `MultiDiscrete` mask may differ in length."""
    if isinstance(masks, list | tuple) and masks and not np.isscalar(masks[0]):
        return np.concatenate([_flat(part) for part in masks])
    return np.array(masks, bool).ravel()
