"""What a replay buffer holds of one leaf of its observations or actions, by the slot of the row.

`accept` and `reserve` do all that can fail, so that a rollout is stored whole or not at all.
"""

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from cpython.ref cimport _Py_REFCNT as Py_REFCNT
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from rollout._data.arrays cimport have_like_rows

import numpy as np

from rollout import _tree as tree
from rollout._data.replay import blobs

cnp.import_array()

cdef enum:
    SPARES = 4  # `obs` and `next_obs` of a sample, and of the one that the caller still holds
    LEAST_SPARE_BYTES = 128 << 10
    MOST_SPARE_BYTES = 64 << 20


@cython.final
@cython.no_gc
cdef class Incoming:
    """A leaf of a rollout that its column has accepted."""


cdef Incoming incoming(Column column, Py_ssize_t rows, Py_ssize_t row_bytes, tuple arrays):
    """`arrays` are contiguous: the values, and for observations `inner`, `tails` and `places`."""
    cdef Incoming new = Incoming.__new__(Incoming)
    new.column, new.rows, new.row_bytes, new.values = column, rows, row_bytes, arrays[0]
    if len(new.values) != rows:
        raise ValueError(f"expected {rows} rows of {column.name}, found {len(new.values)}")
    if len(arrays) == 1:
        return new
    new.inner, new.tails = arrays[1], arrays[2]
    new.places = cnp.PyArray_FROMANY(arrays[3], cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_CARRAY_RO)
    cdef int64_t* places = <int64_t*>cnp.PyArray_DATA(new.places)
    cdef Py_ssize_t row, low = -len(new.tails), high = len(new.inner), known = len(new.places)
    for row in range(rows):
        if row >= known or not low <= places[row] < high:
            raise ValueError(f"expected a successor for each {column.name}, found none at {row}")
    return new


cdef class Column:
    def __init__(self, str name not None, empty, Py_ssize_t capacity):
        self.name, self.empty, self.capacity = name, empty, capacity

    cdef int reserve(self, Py_ssize_t rows) except -1:
        return 0

    cdef bint holds(self, int64_t slot, Side side, Incoming new, Py_ssize_t row) noexcept:
        """Whether that side of the stored row is the other side of the new one."""
        return True

    cdef void put(self, int64_t slot, Incoming new, Py_ssize_t row, Neighbours near) noexcept:
        pass

    cdef tuple take(self, const int64_t* firsts, const int64_t* lasts, Py_ssize_t count):
        """The values in the slots `firsts`, and any successors of those in `lasts`."""
        raise NotImplementedError


cdef class Arrays(Column):
    """Rows of one dtype and shape."""

    def __init__(self, name, cnp.ndarray empty not None, capacity):
        super().__init__(name, empty, capacity)
        self.row_bytes = empty.itemsize * np.prod(np.shape(empty)[1:], dtype=int)
        self.spares = []

    cdef cnp.ndarray checked(self, array, Side side=OBS):
        cdef cnp.ndarray empty = self.empty
        if have_like_rows(array, empty):
            return array
        if not (
            isinstance(array, cnp.ndarray)
            and array.dtype == empty.dtype
            and array.shape[1:] == self.empty.shape[1:]
            and array.ndim
        ):
            raise blobs.unlike(self.name if side == OBS else f"next_{self.name}", empty, array)
        return cnp.PyArray_GETCONTIGUOUS(array)

    cdef cnp.ndarray new_rows(self, Py_ssize_t count):
        """Large ones are views of memory that is used again, once nothing else refers to it.

        Filling fresh pages would cost as much as the copy into them.
        """
        shape = (count, *self.empty.shape[1:])
        if not LEAST_SPARE_BYTES <= count * self.row_bytes <= MOST_SPARE_BYTES:
            return np.empty(shape, self.empty.dtype)
        cdef Py_ssize_t at
        for at in range(len(self.spares)):
            if Py_REFCNT(PyList_GET_ITEM(self.spares, at)) == 1 and len(self.spares[at]) >= count:
                return self.spares[at][:count]
        spare = np.empty(shape, self.empty.dtype)
        self.spares = [spare, *self.spares[:SPARES - 1]]
        return spare[:]


@cython.final
cdef class Values(Arrays):
    """Arrays that have no successors."""

    cdef cnp.ndarray rows

    def __init__(self, name, empty, capacity):
        super().__init__(name, empty, capacity)
        self.rows = np.empty((capacity, *empty.shape[1:]), empty.dtype)

    def accept(self, Py_ssize_t rows, values):
        return incoming(self, rows, self.row_bytes, (self.checked(values),))

    def state(self, Py_ssize_t size):
        return {"rows": self.rows[:size]}

    def restore(self, Py_ssize_t size, state):
        self.rows[:size] = self.checked(state["rows"])

    cdef void put(self, int64_t slot, Incoming new, Py_ssize_t row, Neighbours near) noexcept:
        cdef char* stored = cnp.PyArray_BYTES(self.rows)
        memcpy(stored + slot * self.row_bytes, new.at(row, OBS), self.row_bytes)

    cdef tuple take(self, const int64_t* firsts, const int64_t* lasts, Py_ssize_t count):
        cdef cnp.ndarray taken = self.new_rows(count)
        cdef char* out = cnp.PyArray_BYTES(taken)
        cdef char* stored = cnp.PyArray_BYTES(self.rows)
        cdef Py_ssize_t index, width = self.row_bytes
        for index in range(count):
            memcpy(out + index * width, stored + firsts[index] * width, width)
        return taken, None


@cython.final
cdef class Blobs(Column):
    """Ragged rows or Python objects, as bytes. Rows that have the same share one object."""

    cdef list stored  # two for each slot, by `Side`
    cdef bint has_successors

    def __init__(self, name, empty, capacity, has_successors):
        super().__init__(name, empty, capacity)
        self.stored, self.has_successors = [], has_successors

    def accept(self, Py_ssize_t rows, values, inner=None, tails=None, places=None):
        arrays = [values] if places is None else [values, inner, tails]
        encoded = [blobs.encode(self.name, self.empty, leaf) for leaf in arrays]
        if places is not None:
            encoded.append(places)
        return incoming(self, rows, sizeof(PyObject*), tuple(encoded))

    def state(self, Py_ssize_t size):
        numbers = {}
        ids = [numbers.setdefault(blob, len(numbers)) for blob in self.stored[:2 * size]]
        return {"ids": np.array(ids, np.int64), "rows": blobs.decode(self.empty, list(numbers))}

    def restore(self, Py_ssize_t size, state):
        rows = blobs.encode(self.name, self.empty, state["rows"])
        self.stored = tree.take(rows, state["ids"].reshape(2 * size)).tolist()

    cdef int reserve(self, Py_ssize_t rows) except -1:
        self.stored += [None] * (2 * min(rows, self.capacity - len(self.stored) // 2))
        return 0

    cdef bint holds(self, int64_t slot, Side side, Incoming new, Py_ssize_t row) noexcept:
        return new.places is None or self.stored[2 * slot + side] == blob_at(new, row, other(side))

    cdef void put(self, int64_t slot, Incoming new, Py_ssize_t row, Neighbours near) noexcept:
        obs = blob_at(new, row, OBS)
        next_obs = obs if new.places is None else blob_at(new, row, NEXT_OBS)
        self.stored[2 * slot + OBS] = self.shared(obs, near)
        self.stored[2 * slot + NEXT_OBS] = self.shared(next_obs, near)

    cdef shared(self, blob, Neighbours near):
        cdef int64_t slot, side
        for slot in (near.before, near.after, near.latest):
            for side in range(2 if slot >= 0 else 0):
                if self.stored[2 * slot + side] == blob:
                    return self.stored[2 * slot + side]
        return blob

    cdef tuple take(self, const int64_t* firsts, const int64_t* lasts, Py_ssize_t count):
        obs = blobs.decode(self.empty, [self.stored[2 * firsts[i] + OBS] for i in range(count)])
        if not self.has_successors:
            return obs, None
        next_obs = [self.stored[2 * lasts[i] + NEXT_OBS] for i in range(count)]
        return obs, blobs.decode(self.empty, next_obs)


cdef inline blob_at(Incoming new, Py_ssize_t row, Side side):
    return <object>(<PyObject**>new.at(row, side))[0]
