"""Spaces as plain data: the name of the class, and the arguments that rebuild it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rollout.dataset.stand_ins import StandIn


class CustomSpace(StandIn, spaces.Space[Any]):
    """Stands in for a space of another class. Gymnasium's containers take nothing but spaces."""

    def __init__(self, name: str) -> None:
        StandIn.__init__(self, name, None)
        spaces.Space.__init__(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StandIn) and (other.type, other.value) == (self.type, None)

    __hash__ = StandIn.__hash__

    def __repr__(self) -> str:
        return f"StandIn({self.type!r})"


def describe(space: Any) -> Any:
    match space:
        case None:
            return None
        case spaces.Box():
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}
        case spaces.Discrete():
            dtype = {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
        case spaces.MultiDiscrete():
            limits = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **limits, "dtype": str(space.dtype)}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", **lengths, "charset": "".join(sorted(space.character_set))}
        case spaces.Dict():
            return {"type": "Dict", "spaces": [[k, describe(s)] for k, s in space.spaces.items()]}
        case spaces.Tuple() | spaces.OneOf():
            name = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"type": name, "spaces": list(map(describe, space.spaces))}
        case spaces.Sequence():
            item = describe(space.feature_space)
            return {"type": "Sequence", "space": item, "stack": bool(space.stack)}
        case spaces.Graph():
            nodes, edges = describe(space.node_space), describe(space.edge_space)
            return {"type": "Graph", "node_space": nodes, "edge_space": edges}
        case StandIn():
            return {"type": "Other", "name": space.type}
    return {"type": "Other", "name": f"{type(space).__module__}.{type(space).__name__}"}


def rebuild(described: Any) -> Any:
    if described is None:
        return None
    arguments = dict(described)
    match kind := arguments.pop("type"):
        case "Box":
            shape, dtype = tuple(arguments["shape"]), arguments["dtype"]
            low, high = (np.full(shape, np.array(arguments[end], dtype)) for end in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
        case "Discrete" | "MultiDiscrete" | "MultiBinary" | "Text":
            return getattr(spaces, kind)(**arguments)
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in arguments["spaces"]])
        case "Tuple" | "OneOf":
            return getattr(spaces, kind)(list(map(rebuild, arguments["spaces"])))
        case "Sequence":
            return spaces.Sequence(rebuild(arguments["space"]), stack=arguments["stack"])
        case "Graph":
            return spaces.Graph(rebuild(arguments["node_space"]), rebuild(arguments["edge_space"]))
    return CustomSpace(arguments["name"])


def _bound(bound: np.ndarray) -> Any:
    """One number if it is the same everywhere, as an image's are."""
    first = bound.item(0) if bound.size else 0
    return first if (bound == first).all() else bound.tolist()
