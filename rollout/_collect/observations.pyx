"""Gathers observations as they arrive, and puts them in a rollout's order with no second array."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from rollout._codec.blocks cimport new_column
from rollout._codec.buffer cimport Buffer, Cursor, extend, put
from rollout._codec.frames cimport Frame, Frames
from rollout._codec.layout cimport Tensor
from rollout._codec.values cimport new_array
from rollout._data.rows cimport read_observation, read_packed, take_frame, target_of
from rollout._data.targets cimport Placement, Target
from rollout._protocol.record cimport Item

from rollout import _tree as tree
from rollout._os.pages import copy_on_write

cnp.import_array()

cdef enum:
    LEAST_BLOCK_BYTES = 1 << 20

cdef enum:  # what a place is
    FREE, PROMISED, TAKEN


cdef Observations in_any_order(RowFormat format, Py_ssize_t expected):
    cdef Observations observations = Observations.__new__(Observations)
    observations.column = format.column(expected)
    return observations


cdef Observations in_rounds(RowFormat format, Py_ssize_t expected, Py_ssize_t lives):
    """For rows that will probably end up as one of each of `lives` agents for each `t`."""
    if format.arrays is None:
        return in_any_order(format, expected)
    return Placed(format, expected, lives)


cdef class Observations(Planner):
    cdef int add(self, Row* row) except -1:
        return read_observation(row, self.column)

    cdef finish(self, cnp.ndarray order, Py_ssize_t rows):
        """The first `rows` in this order of all that were added. Call it once."""
        return reordered(self.column.finish(), order, rows)


@cython.final
@cython.internal
@cython.no_gc
cdef class Placed(Observations):
    """Puts each row's arrays where they are expected to end up. A wrong guess costs only a move.

    Where it can, it keeps them in a block and promises its rows to the workers, who fill them.
    """

    cdef Frames frames
    cdef Placement placement  # or None
    cdef list arrays  # by frame; None while they are in the block
    cdef Py_ssize_t capacity, expected, lives, ranked, first_free
    cdef Buffer ranks  # by agent_index: how many agents had been seen before it, or -1
    cdef Buffer places  # by row as added
    cdef Buffer states  # by place, up to the last that is not free

    def __cinit__(self, RowFormat format not None, Py_ssize_t expected, Py_ssize_t lives):
        self.frames, self.column = format.arrays, format.arrays.rest.column(expected)
        self.capacity = self.expected = expected
        self.lives = lives
        self.ranks, self.places, self.states = Buffer(), Buffer(), Buffer()
        if expected > lives and expected * self.frames.row_bytes >= LEAST_BLOCK_BYTES:
            self.placement = format.placement
        if self.placement is not None and self.placement.plans_fit:
            self.hold = self.placement.rollout_blocks.take(expected)
        if self.hold is None:
            self.arrays = [new_rows((<Frame>each).tensor, expected) for each in self.frames.frames]
        else:
            self.placement.planner = <PyObject*>self

    def __dealloc__(self):
        if self.placement is not None and self.placement.planner == <PyObject*>self:
            self.placement.planner = NULL

    cdef Py_ssize_t promise(self, Item* acting) except -2:
        cdef int64_t place = self.expected_place(acting, acting.t + 1)
        if self.hold is None or place < 0:
            return -1
        self.mark(place, PROMISED)
        return place

    cdef int add(self, Row* row) except -1:
        cdef Cursor cursor
        cdef Frame frame
        cdef int64_t place = self.promised_place(row)
        cdef bint is_there = place >= 0
        if not is_there:
            place = self.place_for(row.item)
        read_packed(row, self.column, &cursor)
        if not is_there:
            for frame in self.frames.frames:
                source = take_frame(row, frame, &cursor)
                memcpy(self.address(frame, place), source, frame.tensor.least_bytes)
        self.mark(place, TAKEN)
        return put(self.places, &place, 8)

    cdef int64_t promised_place(self, Row* row) noexcept:
        cdef Target* target = target_of(row)
        if self.hold is None or target == NULL or target.block != <PyObject*>self.hold.block:
            return -1
        return target.row if self.state(target.row) == PROMISED else -1

    cdef int64_t place_for(self, Item* item) except -1:
        cdef int64_t place = self.expected_place(item, item.t)
        if place >= 0:
            return place
        while self.state(self.first_free) != FREE:
            self.first_free += 1
        place = self.first_free
        if place == self.capacity and self.hold is not None:
            self.leave_block()
            return self.place_for(item)
        if place == self.capacity:
            # NumPy touches all the memory that it adds, so large arrays grow gently.
            small = place * self.frames.row_bytes < 1 << 20
            self.resize(1 + place + (place if small else place // 8))
        return place

    cdef int64_t expected_place(self, Item* item, int64_t t) except -2:
        """That of this agent's row at that time, or -1 if it is not free."""
        while self.ranks.size <= 8 * <size_t>item.agent_index:
            (<int64_t*>extend(self.ranks, 8))[0] = -1
        cdef int64_t* rank = <int64_t*>self.ranks.data + item.agent_index
        if rank[0] < 0:
            rank[0] = self.ranked
            self.ranked += 1
        cdef int64_t place = t * self.lives + rank[0]
        return place if 0 <= place < self.capacity and self.state(place) == FREE else -1

    cdef inline char state(self, size_t place) noexcept:
        return self.states.data[place] if place < self.states.size else FREE

    cdef inline int mark(self, size_t place, char state) except -1:
        while self.states.size <= place:
            extend(self.states, 1)[0] = FREE
        self.states.data[place] = state
        return 0

    cdef inline char* address(self, Frame frame, int64_t place) noexcept:
        if self.hold is not None:
            return self.hold.block.address(frame, place)
        cdef char* data = cnp.PyArray_BYTES(<cnp.ndarray>self.arrays[frame.index])
        return data + place * frame.tensor.least_bytes

    cdef int leave_block(self) except -1:
        """Move to arrays of our own, which can grow and be sorted: batches view the block."""
        cdef Frame frame
        cdef size_t place
        cdef list arrays
        with copy_on_write():
            arrays = [new_rows(frame.tensor, self.capacity) for frame in self.frames.frames]
        hold, self.hold, self.arrays, self.first_free = self.hold, None, arrays, 0
        for place in range(self.states.size):
            if self.state(place) != TAKEN:
                self.mark(place, FREE)
                continue
            for frame in self.frames.frames:
                source = hold.block.address(frame, place)
                memcpy(self.address(frame, place), source, frame.tensor.least_bytes)
        return 0

    cdef finish(self, cnp.ndarray order, Py_ssize_t rows):
        cdef cnp.npy_intp place, added = len(order), used = self.states.size
        cdef cnp.ndarray permutation = new_array(1, &used, cnp.NPY_INT64)
        cdef int64_t* sources = <int64_t*>cnp.PyArray_DATA(permutation)
        cdef int64_t* places = <int64_t*>self.places.data
        cdef bint in_place = True
        for place in range(added):
            sources[place] = places[(<int64_t*>cnp.PyArray_DATA(order))[place]]
            in_place &= sources[place] == place or place >= rows
        cdef bint fits = in_place and 10 * rows >= 9 * self.expected
        if self.placement is not None:
            self.placement.plans_fit = fits
        rest = reordered(self.column.finish(), order, rows)
        if self.hold is not None and fits:
            hold, self.hold = self.hold, None
            return self.frames.join(rest, [hold.block.shared(f, rows) for f in self.frames.frames])
        if self.hold is not None:
            self.leave_block()
        if not in_place:
            for place in range(used):
                if self.state(place) == FREE:
                    sources[added] = place
                    added += 1
            self.resize(used)
            for array in self.arrays:
                permute(array, permutation)
        self.resize(rows)
        return self.frames.join(rest, self.arrays)

    cdef int resize(self, Py_ssize_t rows) except -1:
        cdef Frame frame
        cdef cnp.PyArray_Dims shape
        if rows != self.capacity:
            for frame in self.frames.frames:
                frame.tensor.dims[0] = rows
                shape = cnp.PyArray_Dims(&frame.tensor.dims[0], frame.tensor.ndim + 1)
                cnp.PyArray_Resize(self.arrays[frame.index], &shape, False, cnp.NPY_CORDER)
            self.capacity = rows
        return 0


cdef cnp.ndarray new_rows(Tensor tensor, Py_ssize_t rows):
    tensor.dims[0] = rows
    return new_column(tensor.ndim + 1, tensor.dims, tensor.type_number, rows * tensor.least_bytes)


cdef reordered(observations, cnp.ndarray order, Py_ssize_t rows):
    if isinstance(observations, cnp.ndarray):
        permute(observations, order)
        return observations if rows == len(order) else observations[:rows]
    if type(observations) is Frame:
        return observations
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
