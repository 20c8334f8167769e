"""Gathers observations as they arrive, and puts them in a rollout's order with no second array."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from rollout._codec.buffer cimport Buffer, Cursor, extend, put, take
from rollout._codec.layout cimport Tensor
from rollout._codec.values cimport new_array
from rollout._data.rows cimport read_observation
from rollout._protocol.record cimport Item, Record

from rollout import _tree as tree

cnp.import_array()


cdef Observations in_any_order(Layout layout, Py_ssize_t expected):
    cdef Observations observations = Observations.__new__(Observations)
    observations.column = layout.column(expected)
    return observations


cdef Observations in_rounds(Layout layout, Py_ssize_t expected, Py_ssize_t lives):
    """For rows that will probably end up as one of each of `lives` agents for each `t`."""
    if type(layout) is Tensor:
        return Placed(layout, expected, lives)
    return in_any_order(layout, expected)


cdef class Observations:
    cdef int add(self, Row* row) except -1:
        return read_observation(row, self.column)

    cdef finish(self, cnp.ndarray order, Py_ssize_t rows):
        """The first `rows` in this order of all that were added. Call it once."""
        return reordered(self.column.finish(), order, rows)


@cython.final
@cython.internal
cdef class Placed(Observations):
    """Writes each row where it is expected to end up. A wrong guess costs only a move."""

    cdef Tensor layout
    cdef cnp.ndarray array
    cdef Py_ssize_t lives, ranked, first_free
    cdef Buffer ranks  # by agent_index: how many agents had been seen before it, or -1
    cdef Buffer places  # by row as added
    cdef Buffer taken  # a flag for each place, up to the last one that is

    def __cinit__(self, Tensor layout not None, Py_ssize_t expected, Py_ssize_t lives):
        self.layout, self.lives = layout, lives
        layout.dims[0] = expected
        self.array = new_array(layout.ndim + 1, layout.dims, layout.type_number)
        self.ranks, self.places, self.taken = Buffer(), Buffer(), Buffer()

    cdef int add(self, Row* row) except -1:
        cdef int64_t place = self.place_for(row.item)
        cdef size_t width = self.layout.least_bytes
        cdef Cursor cursor
        if place == len(self.array):
            # NumPy touches all the memory that it adds, so large arrays grow gently.
            self.resize(1 + place + (place if place * width < 1 << 20 else place // 8))
        (<Record>row.record).seek(&cursor, row.item.data_at)
        memcpy(cnp.PyArray_BYTES(self.array) + place * width, take(&cursor, width), width)
        while <int64_t>self.taken.size <= place:
            extend(self.taken, 1)[0] = False
        self.taken.data[place] = True
        return put(self.places, &place, 8)

    cdef int64_t place_for(self, Item* item) except -1:
        while self.ranks.size <= 8 * <size_t>item.agent_index:
            (<int64_t*>extend(self.ranks, 8))[0] = -1
        cdef int64_t* rank = <int64_t*>self.ranks.data + item.agent_index
        if rank[0] < 0:
            rank[0] = self.ranked
            self.ranked += 1
        cdef int64_t place = item.t * self.lives + rank[0]
        if 0 <= place < cnp.PyArray_DIM(self.array, 0) and self.is_free(place):
            return place
        while not self.is_free(self.first_free):
            self.first_free += 1
        return self.first_free

    cdef inline bint is_free(self, size_t place) noexcept:
        return place >= self.taken.size or not self.taken.data[place]

    cdef finish(self, cnp.ndarray order, Py_ssize_t rows):
        cdef cnp.npy_intp place, added = len(order), used = self.taken.size
        cdef cnp.ndarray permutation = new_array(1, &used, cnp.NPY_INT64)
        cdef int64_t* sources = <int64_t*>cnp.PyArray_DATA(permutation)
        cdef int64_t* places = <int64_t*>self.places.data
        for place in range(added):
            sources[place] = places[(<int64_t*>cnp.PyArray_DATA(order))[place]]
        for place in range(used):
            if self.is_free(place):
                sources[added] = place
                added += 1
        self.resize(used)
        permute(self.array, permutation)
        self.resize(rows)
        return self.array

    cdef int resize(self, Py_ssize_t rows) except -1:
        cdef cnp.PyArray_Dims shape = cnp.PyArray_Dims(&self.layout.dims[0], self.layout.ndim + 1)
        if rows != len(self.array):
            self.layout.dims[0] = rows
            cnp.PyArray_Resize(self.array, &shape, False, cnp.NPY_CORDER)
        return 0


cdef reordered(observations, cnp.ndarray order, Py_ssize_t rows):
    if isinstance(observations, cnp.ndarray):
        permute(observations, order)
        return observations if rows == len(order) else observations[:rows]
    if isinstance(observations, dict):
        return {key: reordered(part, order, rows) for key, part in observations.items()}
    if isinstance(observations, tuple):
        return tuple([reordered(part, order, rows) for part in observations])
    return tree.take(observations, order[:rows])


cdef int permute(cnp.ndarray array, cnp.ndarray permutation) except -1:
    """`array[:] = array[permutation]` without a second array."""
    cdef Py_ssize_t start, row, rows = len(permutation)
    cdef int64_t* order = <int64_t*>cnp.PyArray_DATA(permutation)
    if not cnp.PyArray_ISCARRAY(array) or len(array) != rows:
        raise ValueError("expected a contiguous array with a row for each index")
    cdef size_t width = cnp.PyArray_NBYTES(array) // max(rows, 1)
    cdef char* data = cnp.PyArray_BYTES(array)
    cdef Buffer scratch = Buffer()
    cdef char* spare = extend(scratch, width + rows)
    cdef char* placed = spare + width
    memset(placed, 0, rows)
    for start in range(rows):
        if placed[start] or order[start] == start:
            continue
        memcpy(spare, data + start * width, width)
        row = start
        while order[row] != start:
            if not 0 <= order[row] < rows or placed[row]:
                raise ValueError("expected a permutation")
            memcpy(data + row * width, data + order[row] * width, width)
            placed[row] = True
            row = order[row]
        memcpy(data + row * width, spare, width)
        placed[row] = True
    return 0
