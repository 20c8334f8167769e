"""Observations as stacks of frames, of which each is stored once. Others are stacks of one.

A row has the ids of `depth + 1` frames: its observation is all but the last, and its successor all
but the first. Frames are shared only where their bytes are equal, and freed with their last row.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uintptr_t
from libc.string cimport memcmp, memcpy

from rollout._data.replay.columns cimport (
    NEXT_OBS,
    OBS,
    Arrays,
    Incoming,
    Neighbours,
    Side,
    incoming,
    other,
)

import numpy as np

cnp.import_array()

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address)

cdef enum:
    BLOCK_BYTES = 64 << 20


@cython.final
cdef class Frames(Arrays):
    cdef Py_ssize_t depth, frame_bytes
    cdef list axes  # along which frames may be stacked, the likeliest first
    cdef Py_ssize_t[::1] runs  # by axis: a stack has so many bytes of each frame in turn
    cdef int32_t[:, ::1] ids  # by slot
    cdef uint8_t[::1] axis_of  # by slot, since blank frames fit any axis
    cdef uint8_t[::1] filled  # by slot
    # Blocks of `2 ** shift` frames, so that growing copies nothing.
    cdef list blocks
    cdef uintptr_t[::1] addresses
    cdef int shift
    cdef int32_t[::1] users  # by id
    cdef int32_t[::1] unused  # a stack of the ids below `top` that have no users
    cdef Py_ssize_t top, unused_count
    cdef uint8_t[::1] scratch  # a stack

    def __init__(self, name, empty, capacity, depth):
        super().__init__(name, empty, capacity)
        shape = empty.shape[1:] or (1,)
        self.axes = [axis for axis, size in enumerate(shape) if size % depth == 0]
        self.axes = [0] if depth == 1 else sorted(self.axes, key=shape.__getitem__)
        if not self.axes:
            raise ValueError(f"expected {name} to be a stack of {depth} frames, found rows {shape}")
        most = capacity * (depth + 1)
        if most > INT32_MAX:
            raise ValueError(
                f"expected a capacity of at most {INT32_MAX // (depth + 1)}, found {capacity}"
            )
        self.depth, self.frame_bytes = depth, self.row_bytes // depth
        self.runs = np.cumprod(shape[::-1], dtype=np.intp)[::-1] * empty.itemsize // depth
        self.ids = np.zeros((capacity, depth + 1), np.int32)
        self.axis_of, self.filled = np.zeros((2, capacity), np.uint8)
        self.shift = max(min(BLOCK_BYTES // max(self.frame_bytes, 1), capacity).bit_length() - 1, 0)
        self.blocks, self.addresses = [], np.zeros((most >> self.shift) + 1, np.uintp)
        self.users, self.unused = np.zeros(most, np.int32), np.zeros(most, np.int32)
        self.scratch = np.zeros(self.row_bytes + 1, np.uint8)

    def accept(self, Py_ssize_t rows, values, inner, tails, places):
        arrays = self.checked(values), self.checked(inner, NEXT_OBS), self.checked(tails, NEXT_OBS)
        cdef Incoming new = incoming(self, rows, self.row_bytes, (*arrays, places))
        cdef Py_ssize_t good, most_good = 0
        if self.depth == 1:
            return new
        for axis in self.axes:
            new.axis = axis
            good = self.count_stacks(new)
            if good == rows:
                self.axes.sort(key=axis.__ne__)
                return new
            most_good = max(most_good, good)
        raise ValueError(
            f"expected {self.name} to be a stack of {self.depth} frames, oldest first, but the "
            f"successor of row {most_good} is not that row moved on by one frame"
        )

    def state(self, Py_ssize_t size):
        cdef Py_ssize_t used = (self.top + (1 << self.shift) - 1) >> self.shift
        blocks = [self.blocks[n][:self.top - (n << self.shift)] for n in range(used)]
        ids, axes = np.asarray(self.ids)[:size], np.asarray(self.axis_of)[:size]
        return {"ids": ids, "axes": axes, "blocks": tuple(blocks)}

    def restore(self, Py_ssize_t size, state):
        """It keeps the full blocks of `state`, which may be too large to hold twice."""
        ids, axes = np.asarray(self.ids)[:size], np.asarray(self.axis_of)[:size]
        ids[:], axes[:] = state["ids"], state["axes"]
        self.filled[:size] = True
        shape = (1 << self.shift, self.frame_bytes)
        for block in state["blocks"]:
            if self.top != len(self.blocks) * shape[0] or self.top + len(block) > len(self.users):
                raise ValueError(f"expected the frames of {self.name} in blocks of shape {shape}")
            if block.shape == shape:
                self.add_block(np.require(block, np.uint8, "CWE"))
            else:
                self.add_block(self.new_block())[:len(block)] = block
            self.top += len(block)
        if not (0 <= ids.min() <= ids.max() < self.top and np.isin(axes, self.axes).all()):
            raise ValueError(f"expected every frame of {self.name}, found some missing")
        users = np.bincount(ids.ravel(), minlength=self.top)
        unused = np.flatnonzero(users == 0)
        np.asarray(self.users)[:self.top] = users
        np.asarray(self.unused)[:len(unused)] = unused
        self.unused_count = len(unused)

    cdef int reserve(self, Py_ssize_t rows) except -1:
        """For the worst case. A page takes memory only once a frame is written to it."""
        cdef Py_ssize_t needed = self.top + rows * (self.depth + 1) - self.unused_count
        while len(self.blocks) << self.shift < min(needed, self.users.shape[0]):
            self.add_block(self.new_block())
        return 0

    cdef new_block(self):
        return np.empty((1 << self.shift, self.frame_bytes), np.uint8)

    cdef add_block(self, cnp.ndarray block):
        self.addresses[len(self.blocks)] = <uintptr_t>cnp.PyArray_DATA(block)
        self.blocks.append(block)
        return block

    cdef inline char* frame(self, int32_t number) noexcept:
        cdef Py_ssize_t within = number & ((1 << self.shift) - 1)
        return <char*>self.addresses[number >> self.shift] + within * self.frame_bytes

    cdef Py_ssize_t count_stacks(self, Incoming new) noexcept:
        """How many rows, from the first on, lead to themselves moved on by one frame."""
        cdef Py_ssize_t row, run = self.runs[new.axis], size = self.row_bytes
        for row in range(new.rows):
            if not moved_on(new.at(row, OBS), new.at(row, NEXT_OBS), size, run, self.depth):
                return row
        return new.rows

    cdef bint holds(self, int64_t slot, Side side, Incoming new, Py_ssize_t row) noexcept:
        cdef char* stack = new.at(row, other(side))
        cdef Py_ssize_t index, width = self.frame_bytes
        if self.runs[self.axis_of[slot]] < width:
            self.build(<char*>&self.scratch[0], slot, side)
            return memcmp(&self.scratch[0], stack, self.row_bytes) == 0
        for index in range(self.depth):
            if memcmp(self.frame(self.ids[slot, side + index]), stack + index * width, width):
                return False
        return True

    cdef void put(self, int64_t slot, Incoming new, Py_ssize_t row, Neighbours near) noexcept:
        cdef int32_t* ids = &self.ids[slot, 0]
        cdef Py_ssize_t index, depth = self.depth
        for index in range(depth + 1):
            if self.filled[slot]:
                self.release(ids[index])
            ids[index] = -1
        if self.has_axis(near.after, new.axis) and self.holds(near.after, OBS, new, row):
            memcpy(ids + 1, &self.ids[near.after, 0], depth * sizeof(int32_t))
        if self.has_axis(near.before, new.axis) and (
            near.before_fits or self.holds(near.before, NEXT_OBS, new, row)
        ):
            memcpy(ids, &self.ids[near.before, 1], depth * sizeof(int32_t))
        cdef int32_t previous = -1
        for index in range(depth + 1):
            if ids[index] < 0:
                ids[index] = self.store(new, row, index, previous, near.latest)
            previous = ids[index]
            self.users[previous] += 1
        self.axis_of[slot], self.filled[slot] = new.axis, True

    cdef inline bint has_axis(self, int64_t slot, int axis) noexcept:
        return slot >= 0 and self.axis_of[slot] == axis

    cdef int32_t store(
        self, Incoming new, Py_ssize_t row, Py_ssize_t index, int32_t previous, int64_t latest
    ) noexcept:
        """The id for that frame of the row.

        Padding repeats the `previous` frame. The env's `latest` row has the frames from before a
        lost life, and what all its agents see.
        """
        cdef Py_ssize_t width = self.frame_bytes, run = self.runs[new.axis]
        cdef Side side = NEXT_OBS if index == self.depth else OBS
        cdef char* frame = new.at(row, side) + (index - side) * run
        if run < width:
            unstack(<char*>&self.scratch[0], frame, width, run, self.depth)
            frame = <char*>&self.scratch[0]
        if previous >= 0 and memcmp(self.frame(previous), frame, width) == 0:
            return previous
        cdef int32_t number
        if latest >= 0 and (side == OBS or self.depth == 1):
            for index in range(self.depth + 1):
                number = self.ids[latest, index]
                if number != previous and memcmp(self.frame(number), frame, width) == 0:
                    return number
        if self.unused_count:
            self.unused_count -= 1
            number = self.unused[self.unused_count]
        else:
            number = self.top
            self.top += 1
        memcpy(self.frame(number), frame, width)
        return number

    cdef inline void release(self, int32_t number) noexcept:
        self.users[number] -= 1
        if not self.users[number]:
            self.unused[self.unused_count] = number
            self.unused_count += 1

    cdef tuple take(self, const int64_t* firsts, const int64_t* lasts, Py_ssize_t count):
        cdef cnp.ndarray obs = self.new_rows(count), next_obs = self.new_rows(count)
        cdef Py_ssize_t index, width = self.row_bytes
        for index in range(count):  # so that the cache's misses overlap
            prefetch(self.frame(self.ids[firsts[index], 0]))
            prefetch(self.frame(self.ids[lasts[index], self.depth]))
        for index in range(count):  # in turn, since the two have frames in common
            self.build(cnp.PyArray_BYTES(obs) + index * width, firsts[index], OBS)
            self.build(cnp.PyArray_BYTES(next_obs) + index * width, lasts[index], NEXT_OBS)
        return obs, next_obs

    cdef inline void build(self, char* out, int64_t slot, Side side) noexcept:
        if self.depth == 1:
            memcpy(out, self.frame(self.ids[slot, <int>side]), self.frame_bytes)
        elif self.frame_bytes:
            self.stack(out, &self.ids[slot, <int>side], self.runs[self.axis_of[slot]])

    cdef void stack(self, char* out, int32_t* ids, Py_ssize_t run) noexcept:
        cdef Py_ssize_t index, runs = self.frame_bytes // run
        if run == 1 and self.depth == 4:
            interleave(
                out, self.frame(ids[0]), self.frame(ids[1]), self.frame(ids[2]), self.frame(ids[3]),
                runs,
            )
            return
        for index in range(self.depth):
            copy_runs(out + index * run, run * self.depth, self.frame(ids[index]), run, run, runs)


cdef void interleave(char* out, char* a, char* b, char* c, char* d, Py_ssize_t size) noexcept:
    """Four grey frames with the channel last, in a form that the compiler vectorises."""
    cdef Py_ssize_t at
    for at in range(size):
        out[4 * at], out[4 * at + 1], out[4 * at + 2], out[4 * at + 3] = a[at], b[at], c[at], d[at]


cdef void unstack(
    char* out, char* frame, Py_ssize_t size, Py_ssize_t run, Py_ssize_t depth
) noexcept:
    """Copy out the frame whose first run is at `frame`."""
    cdef Py_ssize_t at
    if run == 1 and depth == 4:
        for at in range(size):
            out[at] = frame[4 * at]
    else:
        copy_runs(out, run, frame, run * depth, run, size // run)


cdef void copy_runs(
    char* out, size_t out_stride, char* source, size_t stride, size_t run, Py_ssize_t runs
) noexcept:
    cdef Py_ssize_t at
    if run == 1:  # with a constant size, a copy is no call
        for at in range(runs):
            out[at * out_stride] = source[at * stride]
    elif run == 3:
        for at in range(runs):
            memcpy(out + at * out_stride, source + at * stride, 3)
    elif run == 4:
        for at in range(runs):
            memcpy(out + at * out_stride, source + at * stride, 4)
    else:
        for at in range(runs):
            memcpy(out + at * out_stride, source + at * stride, run)


cdef bint moved_on(
    char* stack, char* successor, Py_ssize_t size, Py_ssize_t run, Py_ssize_t depth
) noexcept:
    """Whether `successor` begins with the frames of `stack` but the first."""
    cdef Py_ssize_t at, period = run * depth
    cdef char difference = 0
    if run == 1 and depth == 4:
        for at in range(size // 4):
            difference |= (
                (stack[4 * at + 1] ^ successor[4 * at])
                | (stack[4 * at + 2] ^ successor[4 * at + 1])
                | (stack[4 * at + 3] ^ successor[4 * at + 2])
            )
        return not difference
    for at in range(size // period if size else 0):
        if memcmp(stack + at * period + run, successor + at * period, period - run):
            return False
    return True
