"""What rlgym-learn's serde types do to values: pick keys and fields, convert, call processors.

The pool carries any object, so a type that changes nothing becomes no function at all. Workers
load this module, which is why it knows the types by name and does not import rlgym-learn.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


def keep(value: Any) -> Any:
    return value


def each(function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    return values if function is keep else list(map(function, values))


class Serde(NamedTuple):
    pack: Callable[[Any], Any] = keep  # runs where the value comes from
    unpack: Callable[[Any], Any] = keep  # runs where it arrives


class Serdes(NamedTuple):
    agent_id: Serde
    obs: Serde
    action: Serde
    reward: Serde
    obs_space: Serde
    action_space: Serde
    shared_info: Serde | None
    shared_info_setter: Serde | None
    state: Serde | None

    @classmethod
    def of(cls, serde_types: Any, buffer_size: int) -> "Serdes":
        kinds = (getattr(serde_types, f"{name}_serde_type") for name in cls._fields)
        serdes: list[Any] = [kind and _serde(kind, buffer_size) for kind in kinds]
        return cls(*serdes)

    def needed(self, name: str) -> Serde:
        """One of those that may be None."""
        if (serde := getattr(self, name)) is None:
            raise ValueError(f"this command needs serde_types.{name}_serde_type, which is None")
        return serde


_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "BOOL": bool,
    "COMPLEX": complex,
    "FLOAT": float,
    "INT": operator.index,
}


def _serde(kind: Any, buffer_size: int) -> Serde:
    part = partial(_serde, buffer_size=buffer_size)
    match type(kind).__name__.rpartition("_")[2]:
        case name if name in _NUMBERS:
            return Serde(_NUMBERS[name])
        case "BYTES" | "DYNAMIC" | "PICKLE" | "STRING":
            return Serde()
        case "NUMPY":
            return _array(kind.config)
        case "PYTHONSERDE":
            return _custom(kind.python_serde, buffer_size)
        case "OPTION":
            return _both_ways(_optional, part(kind.value_serde_type))
        case "LIST":
            return _both_ways(_list, part(kind.items_serde_type))
        case "SET":
            items = _both_ways(_list, part(kind.items_serde_type))
            return Serde(items.pack, lambda packed: set(items.unpack(packed)))
        case "TUPLE":
            return _both_ways(_tuple, *map(part, kind.item_serde_types))
        case "DICT":
            pair = _both_ways(_tuple, part(kind.keys_serde_type), part(kind.values_serde_type))
            return Serde(
                lambda value: list(map(pair.pack, value.items())),
                lambda packed: dict(map(pair.unpack, packed)),
            )
        case "TYPEDDICT":
            parts = {key: part(value) for key, value in kind.key_serde_type_dict.items()}
            return _named(parts, operator.getitem, keep)
        case "DATACLASS":
            parts = {key: part(value) for key, value in kind.field_serde_type_dict.items()}
            strategy = kind.init_strategy
            passed = parts if type(strategy).__name__.endswith("ALL") else ()
            build = partial(_instance, kind.clazz, set(getattr(strategy, "kwargs", passed)))
            return _named(parts, getattr, build)
        case "UNION":
            return _union(list(map(part, kind.option_serde_types)), kind.option_choice_fn)
    raise TypeError(f"expected a PyAnySerdeType of rlgym-learn 2.0, found {kind!r}")


def _both_ways(convert: Callable[..., Any], *parts: Serde) -> Serde:
    packs, unpacks = [part.pack for part in parts], [part.unpack for part in parts]
    return Serde(partial(convert, packs), partial(convert, unpacks))


def _optional(functions: list[Any], value: Any) -> Any:
    return None if value is None else functions[0](value)


def _list(functions: list[Any], values: Any) -> list[Any]:
    return list(map(functions[0], values))


def _tuple(functions: list[Any], values: Any) -> tuple[Any, ...]:
    return tuple(function(value) for function, value in zip(functions, values, strict=False))


def _named(parts: dict[str, Serde], read: Callable[..., Any], build: Callable[..., Any]) -> Serde:
    return Serde(
        lambda value: {name: part.pack(read(value, name)) for name, part in parts.items()},
        lambda packed: build({name: part.unpack(packed[name]) for name, part in parts.items()}),
    )


def _instance(kind: type, passed: set[str], fields: dict[str, Any]) -> Any:
    instance = kind(**{name: fields[name] for name in passed})
    for name, value in fields.items():
        if name not in passed:
            setattr(instance, name, value)
    return instance


def _union(options: list[Serde], choose: Callable[[Any], int]) -> Serde:
    def pack(value: Any) -> tuple[int, Any]:
        choice = choose(value)
        return choice, options[choice].pack(value)

    return Serde(pack, lambda packed: options[packed[0]].unpack(packed[1]))


def _array(config: Any) -> Serde:
    before, after = config.preprocessor_fn, config.postprocessor_fn
    shape: Any = partial(_reshaped, tuple(config.shape)) if hasattr(config, "shape") else keep
    return Serde(
        shape if before is None else lambda value: shape(before(value)),
        # The second argument is an offset into rlgym-learn's own buffer.
        keep if after is None else lambda array: after(array, 0),
    )


def _reshaped(shape: tuple[int, ...], array: Any) -> Any:
    return array if array.shape == shape else array.reshape(shape)


def _custom(serde: Any, buffer_size: int) -> Serde:
    # Some pad by address. Bytes objects and bytearrays both start on a multiple of 16.
    def pack(value: Any) -> bytes:
        buffer = memoryview(bytearray(buffer_size))
        return bytes(buffer[: serde.append(buffer, 0, value)])

    return Serde(pack, lambda packed: serde.retrieve(memoryview(packed), 0)[0])
