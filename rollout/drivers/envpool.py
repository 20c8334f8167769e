"""EnvPool takes its seed only when it is built, so a seeded reset builds it anew."""

from typing import Any

from rollout.drivers.base import derives_from


def find(env: Any) -> Any:
    """The EnvPool that `env` is or wraps, or None."""
    if derives_from(env, "envpool", "EnvPoolMixin"):
        return env
    link = _link(env)
    return find(getattr(env, link)) if link else None


def reseeded(env: Any, seed: int) -> Any:
    """`env`, with a new EnvPool of the same settings in the place of its own."""
    if link := _link(env):
        setattr(env, link, reseeded(getattr(env, link), seed))
        return env
    spec = type(env.spec)(env.spec.config._replace(seed=seed, env_seed=[]))
    fresh = type(env)(spec)
    vars(fresh).update(vars(env), spec=spec)  # such as how to render
    env.close()
    return fresh


def _link(env: Any) -> str | None:
    """Where a wrapper of Gymnasium or Stable-Baselines3 keeps what it wraps."""
    return next((name for name in ("env", "venv") if name in getattr(env, "__dict__", ())), None)
