"""What a dataset gives back in place of an object whose class it would have to import."""

import collections
import dataclasses
import reprlib
from functools import cache
from typing import Any


@dataclasses.dataclass(frozen=True)
class StandIn:
    """Takes the place of an object that only its own class could rebuild.

    The object's fields can be read as attributes.

    One for an object of a plain class equals only itself, and its fields, which `vars` gives, may
    hide these two. An info that cannot be unpickled at all becomes `{"unreadable": StandIn(...)}`.

    Attributes:
        type: The name of the class.
        value: The fields of a plain object, dataclass or enum; a container's items; a tensor's
            array; or a codec's bytes. For anything else, its `repr`, cut to 1,000 characters. For a
            container inside itself, or more than 64 deep, "...".
    """

    type: str
    #: Its fields or items if it has any; otherwise its `repr`.
    value: Any = dataclasses.field(hash=False)

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("value")
        if isinstance(fields, dict) and name in fields:
            return fields[name]
        raise AttributeError(f"the StandIn for a {vars(self).get('type')} has no field {name!r}")


class Instance(StandIn):
    """For an object of a plain class. Its fields are its `vars`, and may hide `type` and `value`.

    Like that object, it equals only itself.
    """

    __slots__ = ("_class_name",)
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    def __getattr__(self, name: str) -> Any:
        if name == "type":
            return self._class_name
        if name == "value":
            return vars(self)
        raise AttributeError(f"this StandIn has no field {name!r}, only {list(vars(self))}")

    def __repr__(self) -> str:
        return _Brief().repr(self)


class _Brief(reprlib.Repr):
    """Objects that all refer to each other would take for ever to print in full."""

    def repr_Instance(self, instance: Instance, level: int) -> str:
        fields = self.repr_dict(vars(instance), min(level, 3))
        return f"StandIn(type={instance._class_name!r}, value={fields})"

    def __init__(self) -> None:
        super().__init__()
        self.maxdict = self.maxother = self.maxstring = 60


def class_name(value: Any) -> str:
    """That of the original, for an `Instance`."""
    kind = type(value)
    return value._class_name if kind is Instance else f"{kind.__module__}.{kind.__name__}"


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def named_tuple(name: str, fields: Any, items: Any) -> Any:
    """Of a new class that has this name and these fields."""
    return _named_tuple_class(name, tuple(fields))(*items)


@cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> type:
    def reduce(self: Any) -> Any:  # or pickle would look for the class under its name
        return named_tuple, (name, fields, tuple(self))

    module, _, short = name.rpartition(".")
    base = collections.namedtuple("base", fields, rename=True)  # type: ignore[misc]
    return type(short, (base,), {"__slots__": (), "__module__": module, "__reduce__": reduce})
