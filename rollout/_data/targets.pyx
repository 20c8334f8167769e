"""Chooses, as an action is sent, the row of a block for the frames that it will lead to."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint16_t, uint32_t

from rollout._codec.buffer cimport Buffer, extend
from rollout._codec.frames cimport Frames
from rollout._data.frame_blocks cimport Block, Blocks
from rollout._os.calls cimport PORTABLE
from rollout._os.memory_files cimport guards_are_quick
from rollout._protocol.record cimport Item

cdef enum:
    BATCH_BLOCK_BYTES = 2 << 20  # a huge page; or more, for one send
    LEAST_SLOWLY_GUARDED_BYTES = 64 << 10  # of a row, where its guard takes system calls


cdef Placement new_placement(Frames frames):
    """None if these frames are better off in the rings."""
    if frames is None or PORTABLE:
        return None
    worthwhile = frames.row_bytes >= LEAST_SLOWLY_GUARDED_BYTES or guards_are_quick()
    return Placement(frames) if worthwhile else None


@cython.final
@cython.no_gc
cdef class Targets:
    """Those of one process step, numbered from 1. It holds their rows."""

    def __cinit__(self):
        self.targets, self.blocks = Buffer(), []

    def __dealloc__(self):
        cdef uint32_t number
        cdef Target* first = self.numbered(1)
        cdef Target* last
        for number in range(1, self.count + 1):  # in runs, since a sealed block frees each
            last = self.numbered(number)
            if number == self.count or last[1].block != last.block or last[1].row != last.row + 1:
                (<Block>last.block).release(first.row, last.row + 1)
                first = last + 1

    cdef int add(self, Block block, Py_ssize_t row, uint16_t role) except -1:
        if not self.count or self.numbered(self.count).block != <PyObject*>block:
            self.blocks.append(block)
        (<Target*>extend(self.targets, sizeof(Target)))[0] = Target(<PyObject*>block, row, role)
        self.count += 1
        self.frame_bytes += block.frames.row_bytes
        block.hold(row, row + 1)
        return 1

    cdef bint follows(self, Targets earlier) noexcept:
        if not (self.count and earlier.count):
            return False
        cdef Target* last = earlier.numbered(earlier.count)
        return self.numbered(1).block == last.block and self.numbered(1).row == last.row + 1


cdef class Planner:
    """Knows where a rollout's rows will end up."""

    cdef Py_ssize_t promise(self, Item* acting) except -2:
        """The row for this agent's next observation, which nobody else gets; or -1."""
        raise NotImplementedError


@cython.final
@cython.no_gc
cdef class Placement:
    """For one role. Rows follow each other as they are sent, so a batch is often a run of them."""

    def __cinit__(self, Frames frames not None):
        self.batch_blocks, self.rollout_blocks = Blocks(frames), Blocks(frames)
        self.capacity = BATCH_BLOCK_BYTES // frames.row_bytes or 1
        self.plans_fit = True

    def __dealloc__(self):
        if self.rollout_blocks is not None:
            self.batch_blocks.close()
            self.rollout_blocks.close()

    cdef int assign(self, Item* acting, Py_ssize_t rows_left, Targets targets) except -1:
        """How many targets were added: 1 or 0. `rows_left` of this send include this one."""
        cdef Py_ssize_t row = (<Planner>self.planner).promise(acting) if self.planner else -1
        if row >= 0:
            return targets.add((<Planner>self.planner).hold.block, row, acting.role)
        if self.current is None or self.used + rows_left > self.current.stop:
            self.capacity = max(self.capacity, rows_left)
            self.current = None
            self.current, self.used = self.batch_blocks.take(self.capacity), 0
            if self.current is None:
                return 0
        self.used += 1
        return targets.add(self.current.block, self.used - 1, acting.role)

    cpdef close(self):
        """Free all that nobody holds."""
        self.current = None
        self.batch_blocks.close()
        self.rollout_blocks.close()
