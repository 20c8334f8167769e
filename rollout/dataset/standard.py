"""The types of Python's standard library that a dataset keeps, as lists of simpler values.

A file can only choose among the constructors here.
"""

import array
import zoneinfo
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from operator import attrgetter
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}
_known_zones = cache(zoneinfo.available_timezones)


class Reducer(NamedTuple):
    kind: type
    arguments: Callable[[Any], Any]
    build: Callable[..., Any] | None = None  # by default the type itself


def _items(mapping: Any) -> list[Any]:
    return [dict(mapping)]


def _text(value: Any) -> list[str]:
    return [str(value)]


def _defaultdict_arguments(mapping: defaultdict[Any, Any]) -> list[Any]:
    names = (name for name, kind in _FACTORIES.items() if kind is mapping.default_factory)
    return [next(names, None), dict(mapping)]


def _clock_arguments(moment: datetime | time) -> list[Any]:
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, zoneinfo.ZoneInfo) else None
    return [moment.isoformat(), moment.fold, zone]


def _clock(kind: Any, text: str, fold: int, zone: str | None) -> Any:
    """The text has the offset from UTC, which serves if the zone is not known here."""
    moment = kind.fromisoformat(text).replace(fold=fold)
    if zone is not None and zone in _known_zones():
        local = moment.replace(tzinfo=zoneinfo.ZoneInfo(zone))
        if local.utcoffset() == moment.utcoffset():  # the zone's rules may have changed since
            return local
    return moment


_BOUNDS = attrgetter("start", "stop", "step")
_REDUCERS = {
    reducer.kind.__name__: reducer
    for reducer in (
        *(Reducer(kind, _items) for kind in (OrderedDict, Counter, UserDict, MappingProxyType)),
        Reducer(
            defaultdict,
            _defaultdict_arguments,
            lambda factory, items: defaultdict(_FACTORIES.get(factory), items),
        ),
        Reducer(ChainMap, attrgetter("maps")),
        Reducer(SimpleNamespace, lambda space: [vars(space)], lambda kept: SimpleNamespace(**kept)),
        Reducer(deque, lambda items: [list(items), items.maxlen]),
        Reducer(UserList, lambda items: [list(items)]),
        Reducer(array.array, lambda items: [items.typecode, items.tolist()]),
        Reducer(bytearray, lambda data: [bytes(data)]),
        Reducer(range, _BOUNDS),
        Reducer(slice, _BOUNDS),
        Reducer(date, _text, date.fromisoformat),
        Reducer(time, _clock_arguments, partial(_clock, time)),
        Reducer(datetime, _clock_arguments, partial(_clock, datetime)),
        Reducer(timedelta, attrgetter("days", "seconds", "microseconds")),
        Reducer(timezone, lambda zone: [zone.utcoffset(None)]),
        Reducer(Fraction, attrgetter("numerator", "denominator")),
        *(Reducer(k, _text) for k in (Decimal, UUID, PosixPath, PurePosixPath, PureWindowsPath)),
    )
}


def take_apart(value: Any) -> list[Any] | None:
    """The name of its type, then its arguments; None if it is not of exactly one of the types."""
    name = type(value).__name__
    if name in _REDUCERS and _REDUCERS[name].kind is type(value):
        return [name, *_REDUCERS[name].arguments(value)]
    return None


def build(name: str, *arguments: Any) -> Any:
    reducer = _REDUCERS[name]
    return (reducer.build or reducer.kind)(*arguments)
