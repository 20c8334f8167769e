"""entity-gym envs, alone or as a whole `VecEnv`. docs/entities.md describes their rows.

The drivers import entity-gym, so they are loaded only after a factory has built such an env.
"""

import random
from collections.abc import Callable
from typing import Any

from rollout.drivers.base import Driver, derives_from
from rollout.drivers.entity_rows import is_entity_space, random_actions

__all__ = ["is_entity_space", "random_actions", "seeded_host"]


def recognise(env: Any, lists_flags: bool = False) -> Driver | None:
    if derives_from(env, "entity_gym", "Environment"):
        from rollout.drivers.entity_drivers import EntityDriver

        return EntityDriver(env, lists_flags)
    if derives_from(env, "entity_gym", "VecEnv"):
        from rollout.drivers.entity_drivers import EntityHostDriver

        return EntityHostDriver(env, lists_flags)
    return None


def listing_flags(create: Callable[..., Any], *args: Any) -> Driver:
    """Build an entity env whose `info["given"]` lists the masks that it gave itself.

    Rows have every mask, but entity-gym's batches have only those.
    """
    env = create(*args)
    if (driver := recognise(env, lists_flags=True)) is None:
        raise TypeError(f"expected an entity-gym Environment or VecEnv, found {type(env)}")
    driver.reward_dtype = "float32"
    return driver


def seeded_host(create_vec_env: Callable[[int, int], Any], count: int) -> Driver:
    """Host `create_vec_env(count, first_env_index)`, with the pool's seed for that index.

    A Rust env takes no other seed, so each seeded reset builds it anew.
    """
    env = create_vec_env(count, random.randrange(2**31))
    if not derives_from(env, "entity_gym", "VecEnv"):
        raise TypeError(f"expected an entity-gym VecEnv, found {type(env)}")
    from rollout.drivers.entity_drivers import EntityHostDriver

    return EntityHostDriver(env, rebuild=lambda seed: create_vec_env(count, seed))
