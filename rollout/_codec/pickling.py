"""cloudpickle, for two processes that run one program.

Code keeps its file name and source, for tracebacks. A class from the script stays one class: what
arrives as a copy of a class that is already here changes nothing.
"""

import io
import linecache
import marshal
import pickle
import weakref
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from types import CodeType
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _get_or_create_tracker_id

_whole: "weakref.WeakSet[type]" = weakref.WeakSet()  # classes that need no filling in


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            return _code, (marshal.dumps(obj), _unsaved_source(obj.co_filename))
        reduced = super().reducer_override(obj)
        if issubclass(type(obj), type) and reduced is not NotImplemented and len(reduced) == 6:
            make, arguments, state, *_, fill = reduced
            _whole.add(obj)
            return make, arguments, (fill, state), None, None, _fill_once
        return reduced


class _PlacelessPickler(Pickler):
    """For comparing: it leaves out file names, line numbers and the random ids of classes."""

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            return obj.co_code, obj.co_consts, obj.co_names
        if type(obj) is dict and "__file__" in obj:  # a function's module
            return obj.get("__name__")
        return (obj.__module__, obj.__qualname__) if issubclass(type(obj), type) else None


def dumps(value: Any, pickler: type[cloudpickle.Pickler] = Pickler) -> bytes:
    file = io.BytesIO()
    pickler(file).dump(value)
    return file.getvalue()


class Packed:
    """A value that is unpickled only when asked for, so that an error has someone to go to."""

    def __init__(self, value: Any) -> None:
        self._pickled = dumps(value)

    @classmethod
    def of(cls, pickled: bytes) -> "Packed":
        packed = cls.__new__(cls)
        packed._pickled = pickled
        return packed

    def __bytes__(self) -> bytes:
        return self._pickled

    def unpack(self) -> Any:
        return pickle.loads(self._pickled)

    def is_copy_of(self, other: "Packed") -> bool:
        return self._pickled == other._pickled

    def is_equivalent_to(self, other: "Packed") -> bool:
        """A copy, or what another run of the script made of it, perhaps from another file."""
        return self.is_copy_of(other) or self._digest == other._digest

    @cached_property
    def _digest(self) -> bytes:
        return sha256(dumps(self.unpack(), _PlacelessPickler)).digest()


def share_classes() -> None:
    """Before a fork: give those that cannot be imported the id that both sides will know."""
    classes: list[type] = [object]
    for kind in classes:  # the list grows as we go
        subclasses: list[type] = type.__subclasses__(kind)
        classes += [each for each in subclasses if each.__base__ is kind]
        if vars(kind).get("__module__") == "__main__" or "<locals>" in kind.__qualname__:
            _get_or_create_tracker_id(kind)
            _whole.add(kind)


def _unsaved_source(filename: str) -> Any:
    """A notebook's cell, which only linecache holds: its entry has no time of change."""
    entry = linecache.cache.get(filename, ())
    return entry if len(entry) == 4 and entry[1] is None else None


def _code(marshalled: bytes, source: Any) -> CodeType:
    code = marshal.loads(marshalled)
    if source is not None:
        linecache.cache[code.co_filename] = source
    return code


def _fill_once(kind: type, filling: tuple[Callable[[type, Any], object], Any]) -> None:
    if kind not in _whole:
        fill, state = filling
        fill(kind, state)
        _whole.add(kind)
