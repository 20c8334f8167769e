"""What a policy is, and what it may return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from rollout._data.batch import Batch

Policy = Callable[[Batch], Any]


@dataclass(slots=True)
class Act:
    """What a policy may return instead of bare actions. Everything has one row per row."""

    __module__ = "rollout"  # so that pickles name no private module

    action: Any
    extras: Mapping[str, Any] | None = None  # stored beside each transition
    state: Any = None  # comes back as `batch.state` at the life's next step


def identical(one: Any, other: Any) -> bool:
    """`agent.act` is a new object each time it is written."""
    return one is other or (isinstance(one, MethodType) and one == other)
