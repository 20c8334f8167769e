from libc.stdint cimport uint32_t
from libc.string cimport memcpy


cdef struct Cursor:
    const char* at
    const char* end


cdef class Writer:
    cdef char* data  # moves when the writer grows: keep offsets, not pointers
    cdef size_t size
    cdef size_t capacity

    cdef int grow(self, size_t needed) except -1


cdef class Buffer(Writer):
    pass


cdef object damage(str what)


cdef inline int corrupt(str what) except -1:
    raise damage(what)


cdef inline const char* take(Cursor* cursor, size_t size) except NULL:
    """The next `size` bytes. Every read of a record goes through this one check."""
    if size > <size_t>(cursor.end - cursor.at):
        corrupt("a value runs past the end of its record")
    cursor.at += size
    return cursor.at - size


cdef inline Py_ssize_t take_count(Cursor* cursor) except -1:
    cdef uint32_t count
    memcpy(&count, take(cursor, 4), 4)
    return count


cdef inline char* extend(Writer out, size_t size) except NULL:
    """Room for `size` more bytes."""
    if out.size + size >= out.capacity:
        out.grow(out.size + size + 1)
    out.size += size
    return out.data + out.size - size


cdef inline int put(Writer out, const void* source, size_t size) except -1:
    if size:
        memcpy(extend(out, size), source, size)
    return 0


cdef inline int put_count(Writer out, uint32_t count) except -1:
    return put(out, &count, 4)
