"""A rollout whose observations have all gone through one function."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rollout import _tree as tree
from rollout._data.snapshots import snapshot
from rollout._os.pages import copy_on_write
from rollout._tree import Tree

if TYPE_CHECKING:
    from rollout._data.transitions import Rollout


def map_obs(data: "Rollout", function: Callable[[Tree], Tree]) -> "Rollout":
    """A copy whose `obs`, `next_obs` and `bootstrap.obs` all went through `function`.

    It gets batches, which it may edit, and each observation once.

    Raises:
        Misfit: It did not return a row for each row.
    """

    def mapped(obs: Tree, rows: int, has_successors: bool = False) -> Tree:
        result = function(tree.select(obs, np.arange(rows)))
        # So that `obs` and `next_obs` can share their pages. The caller must get no such array.
        with copy_on_write() if has_successors else nullcontext():
            result = snapshot(result, rows, "the result of map_obs's function")
        return tree.detached(result) if has_successors else result  # objects may hold such arrays

    state = data.__getstate__()  # it has the successors only where they have been edited
    tails, episodes = state.pop("ends")
    names = [name for name in ("obs", "env_next_obs", "next_obs") if name in state]
    source = "env_next_obs" not in state and "obs"  # of the successors
    columns = {name: mapped(state.pop(name), len(data), name == source) for name in names}
    state = copy.deepcopy(state | {"ends": (replace(tails, obs=None), episodes)})
    state["ends"][0].obs = mapped(tails.obs, len(tails))
    result = object.__new__(type(data))
    result.__setstate__(state | columns)
    return result
