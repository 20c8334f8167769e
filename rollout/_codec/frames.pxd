cimport cython

from rollout._codec.layout cimport Layout, Tensor


@cython.final
cdef class Frame(Layout):
    cdef Tensor tensor
    cdef Py_ssize_t index
    cdef size_t before  # the bytes of the earlier frames of a row, aligned
    cdef object source  # what was packed last
    cdef const char* data  # its bytes

    cdef inline size_t offset(self, size_t capacity, size_t row) noexcept:
        """In a block, which has a column of `capacity` rows for each frame."""
        return capacity * self.before + row * self.tensor.least_bytes


@cython.final
cdef class Frames:
    cdef Layout rest
    cdef list frames
    cdef size_t row_bytes  # in a block

    cdef Layout stand_in(self, Layout layout, size_t least_bytes)
    cdef join(self, rest, list arrays)


cdef Frames frames_of(Layout layout, size_t least_bytes=*)
