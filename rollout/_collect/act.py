"""What a policy is, and what it may return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from rollout._data.batch import Batch

Policy = Callable[[Batch], Any]


@dataclass(slots=True)
class Act:
    """What a policy may return instead of bare actions. Everything has one row per row.

    Arrays and CPU tensors both work. They are copied, so the policy may reuse its buffers.

    Attributes:
        action: Nested as the space is.
        extras: Any Mapping of data to store beside each transition. It may nest in Mappings and
            tuples, and hold `Ragged`; a list is a column. Its keys and row shapes must stay the
            same within a call.
        state: Arrays, nested in tuples, lists and Mappings. The same life's next row gets them as
            `batch.state`, in the same containers.
    """

    __module__ = "rollout"  # so that pickles name no private module

    action: Any
    extras: Mapping[str, Any] | None = None
    state: Any = None


def identical(one: Any, other: Any) -> bool:
    """`agent.act` is a new object each time it is written."""
    return one is other or (isinstance(one, MethodType) and one == other)
