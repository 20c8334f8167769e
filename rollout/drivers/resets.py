"""A reset's seed and options, for protocols that have no place for them."""

import warnings
from typing import Any

from rollout._protocol.seeds import seed_global_generators
from rollout.drivers.attributes import keywords, reset_keywords


def refuse_options(options: Any) -> None:
    if options:
        raise TypeError(f"expected no options, since the env takes none, found {options!r}")


def reset_match(env: Any, seed: int | None, options: Any) -> Any:
    """Reset an RLGym or list-style match, with what its `reset` names."""
    seed_global_generators(seed)
    given: dict[str, Any] = {}
    if seed is not None and "seed" in reset_keywords(env):
        given["seed"] = seed
    if options and "options" in keywords(env, "reset", "options"):
        given["options"] = options
    elif options:
        warnings.warn(
            f"the options are ignored, since {type(env).__name__}.reset() takes none; "
            "change the match with set_attr or set_state",
            stacklevel=1,
        )
    return env.reset(**given)
