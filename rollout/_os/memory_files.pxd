cimport cython
from libc.stdint cimport int32_t, uint64_t


cdef struct FileAddress:  # how another process finds a memory file
    uint64_t inode
    int32_t pid
    int32_t descriptor


cdef struct View:  # a copy-on-write mapping, which must not be moved while it is open
    char* data  # where the file's first byte would be; NULL if it is not open
    size_t start, stop  # the pages that are used
    size_t size  # of the file
    View** entry  # among the latest views, which map the whole file; or NULL


@cython.final
@cython.no_gc
cdef class MemoryFile:
    cdef char* data
    cdef size_t size
    cdef FileAddress address
    cdef size_t forks
    cdef char* spare_views[4]
    cdef int spare_count

    cdef bint open_view(self, View* view, size_t start, size_t stop) noexcept
    cdef void close_view(self, View* view) noexcept
    cdef void unmap_pages(self) noexcept
    cdef void discard(self, size_t start, size_t stop) noexcept
    cdef bint is_ours_alone(self) noexcept
    cdef void withdraw(self) noexcept


@cython.final
@cython.no_gc
cdef class GuardedFile:
    cdef char* data
    cdef size_t size
    cdef FileAddress address

    cdef bint write(self, size_t start, const char* source, size_t size) except -1
    cdef void unmap_pages(self) noexcept
    cdef bint is_offered(self) noexcept


cdef MemoryFile new_memory_file(size_t size)
cdef bint guards_are_quick() noexcept
