"""How objects travel that are neither numbers, text, arrays nor plain containers."""

import pickle
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from rollout._codec import pickling
from rollout.errors import CorruptRecord, Misfit

T = TypeVar("T")


class Codec(NamedTuple):
    kind: type
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]


_PICKLE = Codec(object, pickling.dumps, pickle.loads)
registered: dict[bytes, Codec] = {}  # by the name of the type; each worker starts with a copy


def register_codec(
    kind: type[T], encode: Callable[[T], bytes], decode: Callable[[bytes], T]
) -> None:
    """Send objects of exactly this type as `encode(object)` instead of pickling them.

    It applies to pools built afterwards, also inside dicts, lists and tuples.
    """
    registered[_name(kind)] = Codec(kind, encode, decode)


def encode(value: Any) -> bytes:
    name = _name(type(value))
    if name not in registered:
        name = b""
    try:
        body = name + b"\0" + registered.get(name, _PICKLE).encode(value)
    except Exception as error:
        how = "encoded" if name else "pickled"
        raise Misfit(f"a {type(value).__qualname__} cannot be {how}: {error}") from error
    return _checksum(body) + body


def decode(coded: bytes) -> Any:
    # Unpickling damaged bytes can crash the interpreter.
    if coded[:4] != _checksum(coded[4:]):
        raise CorruptRecord("damaged record in shared memory: an object fails its checksum")
    name, _, body = coded[4:].partition(b"\0")
    if name and name not in registered:
        raise Misfit(f"register the codec for {name.decode()} before building the pool")
    return registered.get(name, _PICKLE).decode(body)


def _name(kind: type) -> bytes:
    # Not __qualname__, which a class can lose on its way to a worker.
    return f"{kind.__module__}.{kind.__name__}".encode()


def _checksum(body: bytes) -> bytes:
    # Starting from 1, so that zeroed memory does not pass.
    return zlib.crc32(body, 1).to_bytes(4, "little")
