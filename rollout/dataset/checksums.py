"""zlib's CRC-32 of a file that grows, without a second pass over what is appended."""

import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # the highest bit is the lowest power
_SHORT_BYTES = 1 << 18  # a second pass is quicker than the arithmetic


class Checked(NamedTuple):
    """Bytes in pieces, with their checksum."""

    pieces: Sequence[Any]
    size: int
    crc32: int

    @classmethod
    def of(cls, *pieces: Any) -> "Checked":
        return cls(pieces, sum(map(len, pieces)), _crc32(pieces, 0))

    def crc32_after(self, earlier: int) -> int:
        """That of bytes whose checksum is `earlier`, followed by these."""
        if self.size < _SHORT_BYTES:
            return _crc32(self.pieces, earlier)
        for bit in range(self.size.bit_length()):  # as zlib's crc32_combine, which Python lacks
            if self.size >> bit & 1:
                earlier = _product(earlier, _power(bit + 3))
        return earlier ^ self.crc32


def _crc32(pieces: Sequence[Any], crc32: int) -> int:
    for piece in pieces:
        crc32 = zlib.crc32(piece, crc32)
    return crc32


@cache
def _power(n: int) -> int:
    """The polynomial x ** 2 ** n."""
    return _product(_power(n - 1), _power(n - 1)) if n else _ONE >> 1


def _product(left: int, right: int) -> int:
    product = 0
    for power in range(32):
        if left & _ONE >> power:
            product ^= right
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product
