"""Gymnasium's way to render, also for envs whose `render` takes a `mode`, as up to gym 0.25."""

from typing import Any

from rollout.drivers.attributes import ANY_KEYWORD, get_attr, has_attr, keywords


def render(env: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (args or kwargs or _chosen_mode(env)) and _gives_frames_by_mode(env):
        kwargs = {"mode": "rgb_array"}  # their default opens a window, and returns nothing
    return get_attr(env, "render")(*args, **kwargs)


def render_mode(env: Any) -> str | None:
    offers_frames = metadata(env).get("render_modes") and _gives_frames_by_mode(env)
    return _chosen_mode(env) or ("rgb_array" if offers_frames else None)


def metadata(env: Any) -> dict[str, Any]:
    found = (get_attr(env, "metadata") if has_attr(env, "metadata") else None) or {}
    if "render.modes" in found:
        return {"render_modes": found["render.modes"], **found}
    return found


def _chosen_mode(env: Any) -> str | None:
    return get_attr(env, "render_mode") if has_attr(env, "render_mode") else None


def _gives_frames_by_mode(env: Any) -> bool:
    names = keywords(env, "render", "mode")
    if modes := metadata(env).get("render_modes"):  # gym 0.25 hides the name behind **kwargs
        return "rgb_array" in modes and not names.isdisjoint(("mode", ANY_KEYWORD))
    return "mode" in names
