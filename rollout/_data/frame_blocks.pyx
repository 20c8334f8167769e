"""Blocks: rows of frames in shared memory, written once, which batches and rollouts then view.

All that uses a row holds it. A block that nobody holds is used again, since filling fresh pages
costs several times the copy into them. One that is held for long is *sealed*: it frees each row
that is let go, so that a batch which the caller keeps does not keep the rest.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t
from libc.stdlib cimport calloc, free

from rollout._codec.frames cimport Frame, Frames
from rollout._codec.layout cimport Tensor
from rollout._os.memory_files cimport new_memory_file

from rollout._os.memory_files import descriptors_are_scarce

cnp.import_array()

cdef enum:
    MOST_OPEN = 32  # blocks, each with a descriptor
    MOST_SPARE_BYTES = 256 << 20  # but for the latest
    # The latest blocks may well be let go soon, however little of them is held.
    RECENT = 2
    RECENT_BYTES = 64 << 20


@cython.final
@cython.no_gc
cdef class Block:
    def __dealloc__(self):
        free(self.holds)

    cdef void hold(self, Py_ssize_t first, Py_ssize_t stop) noexcept:
        cdef Py_ssize_t row
        for row in range(first, stop):
            self.held += self.holds[row] == 0
            self.holds[row] += 1

    cdef void release(self, Py_ssize_t first, Py_ssize_t stop) noexcept:
        cdef Py_ssize_t row
        for row in range(first, stop):
            self.holds[row] -= 1
            self.held -= self.holds[row] == 0
        cdef Blocks owner = self.owner
        if owner is None and self.held:  # a page may reach into the next rows
            self.discard_unheld(max(0, first - 1), min(self.capacity, stop + 1))
        elif owner is not None and not self.held:
            owner.limit_spares()

    cdef void discard_unheld(self, Py_ssize_t first, Py_ssize_t stop) noexcept:
        cdef Py_ssize_t row
        cdef size_t end
        cdef Frame frame
        for row in range(first, stop + 1):
            if row == stop or self.holds[row]:
                for frame in self.frames.frames:
                    end = frame.offset(self.capacity, row)
                    if row == self.capacity and frame.index == len(self.frames.frames) - 1:
                        end = self.file.size  # which is rounded up, perhaps to a huge page
                    self.file.discard(frame.offset(self.capacity, first), end)
                first = row + 1

    cdef cnp.ndarray shared(self, Frame frame, Py_ssize_t rows):
        """The first rows themselves, which are not for users."""
        return array_of(new_hold(self, 0, rows), frame, self.file.data)

    cdef cnp.ndarray view(self, Frame frame, Py_ssize_t first, Py_ssize_t stop):
        """A copy of these rows that takes no memory until it is written to, or None."""
        cdef Hold hold = new_hold(self, first, stop)
        cdef bint opened = self.file.open_view(
            &hold.view, frame.offset(self.capacity, first), frame.offset(self.capacity, stop)
        )
        return array_of(hold, frame, hold.view.data) if opened else None


cdef Hold new_hold(Block block, Py_ssize_t first, Py_ssize_t stop):
    cdef Hold hold = Hold.__new__(Hold)
    hold.block, hold.first, hold.stop = block, first, stop
    block.hold(first, stop)
    return hold


cdef cnp.ndarray array_of(Hold hold, Frame frame, char* mapping):
    cdef Tensor tensor = frame.tensor
    hold.frame = frame
    tensor.dims[0] = hold.stop - hold.first
    cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(
        tensor.ndim + 1,
        tensor.dims,
        tensor.type_number,
        mapping + frame.offset(hold.block.capacity, hold.first),
    )
    cnp.set_array_base(array, hold)
    return array


@cython.final
@cython.no_gc
cdef class Hold:
    def __dealloc__(self):
        if self.view.data != NULL:
            self.block.file.close_view(&self.view)
        if self.block is not None:
            self.block.release(self.first, self.stop)


cdef Hold shared_hold(array):
    base = cnp.get_array_base(array) if isinstance(array, cnp.ndarray) else None
    return base if type(base) is Hold and (<Hold>base).view.data == NULL else None


def view_of(array):
    """A copy that shares the pages of `array`, if that is a block's own. Or None."""
    cdef Hold hold = shared_hold(array)
    if hold is None:
        return None
    hold.block.file.unmap_pages()
    return hold.block.view(hold.frame, hold.first, hold.stop)


def unmap_block(array):
    """A block's own array stays, but no longer counts a second time in the resident size."""
    cdef Hold hold = shared_hold(array)
    if hold is not None:
        hold.block.file.unmap_pages()


@cython.final
@cython.no_gc
cdef class Blocks:
    """The blocks that are not sealed. They refer back to it until `close`."""

    def __cinit__(self, Frames frames not None):
        self.frames, self.blocks = frames, []

    cdef Hold take(self, Py_ssize_t rows):
        """All of a block of that many rows, or None."""
        cdef Block block
        cdef Py_ssize_t index
        if self.closed:
            return None
        for index in reversed(range(len(self.blocks))):  # the latest may still be in a cache
            block = self.blocks[index]
            if not block.held and block.capacity == rows and block.file.is_ours_alone():
                del self.blocks[index]
                break
        else:
            self.seal_old()
            block = new_block(self, rows)
        if block is None:
            self.closed = not self.blocks  # if not even one can be had, do not ask for every row
            return None
        self.blocks.append(block)
        return new_hold(block, 0, rows)

    # These make no containers, so the garbage collector cannot release a row in their midst.

    cdef int seal_old(self) except -1:
        """Before a new block is made, so the spares among them are of no use."""
        cdef Block block
        cdef Py_ssize_t index, newer = 0
        cdef Py_ssize_t most_open = RECENT if descriptors_are_scarce() else MOST_OPEN
        cdef size_t newer_bytes = 0
        cdef bint old
        for index in reversed(range(len(self.blocks))):
            block = self.blocks[index]
            if newer >= RECENT:
                block.file.unmap_pages()  # or they would count beside those of its views
            old = newer >= RECENT and newer_bytes >= RECENT_BYTES
            if newer >= most_open or (old and 0 < 2 * block.held < block.capacity):
                self.seal(index)
            elif not block.held and (newer >= RECENT or not block.file.is_ours_alone()):
                self.seal(index)
            newer, newer_bytes = newer + 1, newer_bytes + block.file.size
        return 0

    cdef int limit_spares(self) except -1:
        cdef Block block
        cdef Py_ssize_t index
        cdef size_t spare_bytes = 0
        for index in reversed(range(len(self.blocks))):
            block = self.blocks[index]
            if block.held:
                continue
            if spare_bytes > MOST_SPARE_BYTES or not block.file.is_ours_alone():
                self.seal(index)
            else:
                spare_bytes += block.file.size
        return 0

    cdef int seal(self, Py_ssize_t index) except -1:
        cdef Block block = self.blocks.pop(index)
        block.owner = None
        block.file.withdraw()
        if block.held:
            block.discard_unheld(0, block.capacity)
        return 0

    cdef int close(self) except -1:
        self.closed = True
        while self.blocks:
            self.seal(0)
        return 0


cdef Block new_block(Blocks owner, Py_ssize_t rows):
    cdef Block block = Block.__new__(Block)
    block.frames, block.owner, block.capacity = owner.frames, owner, rows
    block.file = new_memory_file(rows * owner.frames.row_bytes)
    block.holds = <int32_t*>calloc(rows, sizeof(int32_t))
    return None if block.file is None or block.holds == NULL else block
