from libc.stdint cimport int64_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport close


cdef inline char* map_shared(int fd, int64_t offset, size_t size) except NULL:
    cdef void* data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset)
    if data == MAP_FAILED:
        raise MemoryError(f"cannot map {size:,} bytes of shared memory")
    return <char*>data


cdef inline void unmap(char* data, size_t size) noexcept:
    if data != NULL:
        munmap(data, size)


cdef inline int closed(int fd) noexcept:
    """Close it if it is open, and return -1 to keep in its place."""
    if fd >= 0:
        close(fd)
    return -1
