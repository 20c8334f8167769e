"""The check of an argument that counts something."""

from numbers import Integral
from typing import Any


def count(name: str, value: Any, least: int = 1, most: float = 2**62) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"expected {name} to be an integer, found {value!r}")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"expected {name} to be {bound}, found {value}")
    return int(value)
