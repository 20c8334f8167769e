"""Makes one result, and one set of statistics, out of those of several actors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rollout._data.episodes import Episodes

_COUNTS = ("batches", "rows", "restarts", "recycles")
_TIMES = ("seconds", "waiting_seconds", "caller_seconds")
COUNTERS = (*_COUNTS, *_TIMES)
_WORKER_TOTALS = ("restarts", "process_steps", "busy_seconds", "cpu_seconds")


def episodes(parts: Sequence[Any]) -> Any:
    """Every env's first episode, then every env's second, and so on."""
    if isinstance(parts[0], Mapping):
        roles = dict.fromkeys(role for part in parts for role in part)
        return {role: episodes([part[role] for part in parts if role in part]) for role in roles}
    joined = Episodes.join(parts)
    seen: Counter[tuple[int, int]] = Counter()
    turns = []
    for slot in zip(joined.env_id.tolist(), joined.agent.tolist(), strict=True):
        seen[slot] += 1
        turns.append(seen[slot])
    return joined[np.lexsort((joined.env_id, np.array(turns)))]


def spaces(parts: Sequence[Any]) -> Any:
    """With roles, an actor knows only those that its envs have had."""
    if not isinstance(parts[0], dict):
        return parts[0]
    return {role: space for part in parts for role, space in part.items()}


def stats(parts: Sequence[dict[str, Any]], added: Counter[str]) -> dict[str, Any]:
    counts = {key: added[key] + sum(part[key] for part in parts) for key in _COUNTS}
    return {
        **counts,
        **{key: added[key] + fmean(part[key] for part in parts) for key in _TIMES},
        "mean_batch_size": counts["rows"] / max(counts["batches"], 1),
        "min_process_steps": max(part["min_process_steps"] for part in parts),
        "workers": [dict(worker) for part in parts for worker in part["workers"]],
    }


def continued_stats(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The totals of a replacement go on from those of the actor that was lost."""
    if not earlier:
        return now
    workers = [
        new | {key: old[key] + new[key] for key in _WORKER_TOTALS}
        for old, new in zip(earlier["workers"], now["workers"], strict=True)
    ]
    totals = {key: earlier[key] + now[key] for key in COUNTERS}
    return now | totals | {"workers": workers}
