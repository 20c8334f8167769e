"""Collect from an entity env, with a policy that scores every entity of every env in one call.

In CherryPick, the player picks 16 of 32 cherries, one per step. Picking the best returns 1.
It needs entity-gym, and so Python 3.10 and NumPy 1.
"""

import numpy as np
from entity_gym.examples import CherryPick

import rollout


def pick_the_best(batch: rollout.Batch) -> dict[str, rollout.Ragged]:
    cherries = batch.obs["entities"]["Cherry"]  # one array for all envs, and offsets into it
    offer = batch.obs["actions"]["Pick Cherry"]
    actees = offer["actees"]
    row = np.repeat(np.arange(len(batch)), actees.lengths)

    # Cherries are the first type that the env declares, so their indices start at 0 in each row.
    quality = cherries.values[cherries.offsets[row] + actees.values, 0]
    best = np.lexsort((-quality, row))[actees.offsets[:-1]]

    # Each actor, here one per row, answers with a place in its row's list of actees.
    return {"Pick Cherry": rollout.Ragged(best - actees.offsets[:-1], offer["actors"].offsets)}


if __name__ == "__main__":
    with rollout.Pool(CherryPick, num_envs=16, seed=0) as pool:
        data = rollout.Collector(pool, pick_the_best).collect(steps=64)

    cherries = data.obs["entities"]["Cherry"]
    print(f"{len(data)} transitions hold {len(cherries.values)} cherries")
    print(f"mean return of {len(data.episodes)} episodes: {data.episodes.returns.mean():.3f}")
