"""The large arrays of an observation, apart from the rest, so that they can bypass the rings.

A packed row is its rest, then its frames, unless those were written to a block.
"""

cimport cython
cimport numpy as cnp

from rollout._codec.buffer cimport Cursor, Writer
from rollout._codec.layout cimport Column, Layout, Tensor
from rollout._codec.nested cimport Fields

cnp.import_array()

cdef enum:
    LEAST_BYTES = 4 << 10
    ALIGNMENT = 64


cdef Frames frames_of(Layout layout, size_t least_bytes=LEAST_BYTES):
    """None if it has no large array in a fixed place."""
    cdef Frames frames = Frames.__new__(Frames)
    frames.frames = []
    frames.rest = frames.stand_in(layout, least_bytes)
    return frames if frames.frames else None


@cython.final
cdef class Frames:
    cdef Layout stand_in(self, Layout layout, size_t least_bytes):
        cdef Frame frame
        if type(layout) is Fields:
            parts = [self.stand_in(part, least_bytes) for part in (<Fields>layout).parts]
            return (<Fields>layout).with_parts(parts)
        if type(layout) is not Tensor or layout.least_bytes < least_bytes:
            return layout
        frame = Frame.__new__(Frame)
        frame.tensor, frame.index, frame.before = layout, len(self.frames), self.row_bytes
        self.frames.append(frame)
        self.row_bytes += (layout.least_bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
        return frame

    cdef join(self, rest, list arrays):
        """A whole batch, from a batch of the rest and an array for each frame."""
        if type(rest) is Frame:
            return arrays[(<Frame>rest).index]
        if type(rest) is dict:
            return {key: self.join(part, arrays) for key, part in (<dict>rest).items()}
        if type(rest) is tuple:
            return tuple([self.join(part, arrays) for part in <tuple>rest])
        return rest


@cython.final
cdef class Frame(Layout):
    """Stands for one in the rest. Packing only checks and notes it, and its batch is itself."""

    cdef int pack(self, value, Writer out) except -1:
        self.source = self.tensor.as_row(value)
        self.data = cnp.PyArray_BYTES(<cnp.ndarray>self.source)
        return 0

    cdef int pack_rows(self, batch, Py_ssize_t start, Py_ssize_t count, Writer out) except -1:
        self.source = batch
        self.data = cnp.PyArray_BYTES(<cnp.ndarray>batch) + start * self.tensor.least_bytes
        return 0

    cpdef Column column(self, Py_ssize_t expected_rows):
        cdef NoColumn column = NoColumn.__new__(NoColumn)
        column.frame = self
        return column


@cython.final
@cython.internal
cdef class NoColumn(Column):
    cdef Frame frame

    cdef int read(self, Cursor* cursor, Py_ssize_t count) except -1:
        return 0

    cpdef finish(self):
        return self.frame
