"""Checked reading and growing writing of raw bytes."""

from cpython.mem cimport PyMem_Free, PyMem_Realloc

from rollout.errors import CorruptRecord


cdef object damage(str what):
    return CorruptRecord(f"damaged record in shared memory: {what}")


cdef class Writer:
    cdef int grow(self, size_t needed) except -1:
        raise NotImplementedError


cdef class Buffer(Writer):
    """A writer on the heap."""

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef int grow(self, size_t needed) except -1:
        cdef size_t capacity = max(needed, 2 * self.capacity, <size_t>256)
        cdef char* data = <char*>PyMem_Realloc(self.data, capacity)
        if data == NULL:
            raise MemoryError(f"cannot allocate {capacity:,} bytes")
        self.data = data
        self.capacity = capacity
        return 0
