"""Random numbers with no state: a row's numbers are a hash of its key, a salt and the cell."""

cimport numpy as cnp
from libc.math cimport M_PI, cos, isinf, log, sqrt
from libc.stdint cimport uint64_t

cnp.import_array()

cdef uint64_t GAMMA = 0x9E3779B97F4A7C15ULL


cdef union Number:
    uint64_t whole
    double real


cdef inline uint64_t mix(uint64_t key, uint64_t count) noexcept:
    """Output number `count` of a SplitMix64 generator that starts at `key`."""
    cdef uint64_t bits = key + (count + 1) * GAMMA
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)


cdef inline double fraction(uint64_t bits) noexcept:
    """Strictly between 0 and 1."""
    return (<double>(bits >> 12) + 0.5) / 4503599627370496.0


cdef void* data(cnp.ndarray array, int type_number, Py_ssize_t size) except NULL:
    if (
        cnp.PyArray_TYPE(array) != type_number
        or cnp.PyArray_SIZE(array) != size
        or not cnp.PyArray_ISCARRAY_RO(array)
    ):
        raise TypeError(f"expected {size} contiguous values of 64 bits, found {array!r}")
    return cnp.PyArray_DATA(array)


cdef cnp.ndarray rows_like(cnp.ndarray row, Py_ssize_t rows):
    cdef cnp.npy_intp[65] dims  # NumPy allows 64 axes
    cdef int axis
    dims[0] = rows
    for axis in range(cnp.PyArray_NDIM(row)):
        dims[axis + 1] = cnp.PyArray_DIM(row, axis)
    return cnp.PyArray_EMPTY(cnp.PyArray_NDIM(row) + 1, dims, cnp.PyArray_TYPE(row), False)


def derive(cnp.ndarray keys not None, cnp.ndarray counts not None):
    """A new key for each pair of a key and a count."""
    cdef cnp.npy_intp row, rows = cnp.PyArray_SIZE(keys)
    cdef uint64_t* key = <uint64_t*>data(keys, cnp.NPY_INT64, rows)
    cdef uint64_t* count = <uint64_t*>data(counts, cnp.NPY_INT64, rows)
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &rows, cnp.NPY_INT64, False)
    cdef uint64_t* out = <uint64_t*>cnp.PyArray_DATA(result)
    for row in range(rows):
        out[row] = mix(mix(key[row], 0), count[row])
    return result


def draw(
    uint64_t salt, cnp.ndarray lows not None, cnp.ndarray highs not None, cnp.ndarray keys not None
):
    """A row per key, of the bounds' shape and dtype and uniform between them, both included."""
    cdef Py_ssize_t row, cell, rows = cnp.PyArray_SIZE(keys), cells = cnp.PyArray_SIZE(lows)
    cdef int kind = cnp.NPY_DOUBLE if cnp.PyArray_ISFLOAT(lows) else cnp.NPY_INT64
    cdef uint64_t* key = <uint64_t*>data(keys, cnp.NPY_INT64, rows)
    cdef Number* low = <Number*>data(lows, kind, cells)
    cdef Number* high = <Number*>data(highs, kind, cells)
    cdef cnp.ndarray result = rows_like(lows, rows)
    cdef Number* out = <Number*>cnp.PyArray_DATA(result)
    cdef uint64_t bits, span
    for row in range(rows):
        for cell in range(cells):
            bits = mix(key[row] ^ salt, cell)
            if kind == cnp.NPY_DOUBLE:
                out[row * cells + cell].real = real(bits, low[cell].real, high[cell].real)
            else:
                span = high[cell].whole - low[cell].whole + 1  # 0 for all 64 bits
                out[row * cells + cell].whole = low[cell].whole + (bits % span if span else bits)
    return result


cdef inline double real(uint64_t bits, double low, double high) noexcept:
    """With one infinite bound it is exponential, and with two normal."""
    cdef double share = fraction(bits)
    if isinf(low) and isinf(high):
        return sqrt(-2 * log(share)) * cos(2 * M_PI * fraction(mix(bits, 0)))
    if isinf(high):
        return low - log(share)
    if isinf(low):
        return high + log(share)
    return min(max(low * (1 - share) + high * share, low), high)  # high - low may overflow
