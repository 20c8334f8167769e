"""Memory that the caller owns and views privately, and that workers write to under a guard.

It is for the Linux back end. Whatever fails here only means that frames take the rings.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdio cimport snprintf
from libc.string cimport memcpy
from posix.fcntl cimport O_CLOEXEC, O_RDWR, open
from posix.mman cimport MADV_DONTNEED, MAP_PRIVATE, MAP_SHARED, PROT_READ, madvise, mprotect, munmap
from posix.stat cimport fstat, stat, struct_stat
from posix.unistd cimport close, ftruncate, getpid

from rollout._os.calls cimport open_memfd, remove_pages
from rollout._os.mappings cimport closed
from rollout._os.pages cimport HUGE_PAGE, fork_count, map_file, use_huge_pages, whole_pages


cdef extern from "_os/write_guard.h":
    int protection_key()
    int guard_mapping(void* start, size_t size)
    int set_writable(void* start, size_t size, bint writable)


cdef enum:
    MOST_MAPPINGS = 16384  # of the 65,530 that Linux gives a process
    FAULT_AROUND = 64 << 10

cdef size_t mappings = 0


cdef bint guards_are_quick() noexcept:
    return protection_key() >= 0


cdef char* mapped(int descriptor, size_t size, int sharing) noexcept:
    global mappings
    cdef char* data = map_file(descriptor, size, sharing) if mappings < MOST_MAPPINGS else NULL
    mappings += data != NULL
    return data


cdef void unmap(char* data, size_t size) noexcept:
    global mappings
    if data != NULL:
        munmap(data, size)
        mappings -= 1


cdef inline void widen(size_t* start, size_t* stop, size_t size) noexcept:
    """To whole huge pages, since a call on part of one splits it."""
    start[0] -= start[0] % HUGE_PAGE
    stop[0] = min(size, (stop[0] + HUGE_PAGE - 1) // HUGE_PAGE * HUGE_PAGE)


cdef MemoryFile new_memory_file(size_t size):
    """Or None."""
    cdef MemoryFile file = MemoryFile.__new__(MemoryFile)
    cdef struct_stat status
    cdef int descriptor = open_memfd()
    cdef size_t spare = -size % HUGE_PAGE
    file.size = size + spare if spare <= size // 8 else whole_pages(size)
    file.forks, file.address.descriptor = fork_count(), descriptor
    if descriptor < 0 or ftruncate(descriptor, file.size) or fstat(descriptor, &status):
        return None
    if status.st_nlink:  # gVisor, which cannot free part of a file, so a batch would keep it all
        return None
    file.address.inode, file.address.pid = status.st_ino, getpid()
    file.data = mapped(descriptor, file.size, MAP_SHARED)
    if file.data == NULL:
        return None
    use_huge_pages(file.data, 0, file.size)
    return file


@cython.final
@cython.no_gc
cdef class MemoryFile:
    def __cinit__(self):
        self.address.descriptor = -1

    def __dealloc__(self):
        if self.data != NULL:
            self.discard(0, self.size)  # a worker may still have it mapped
        self.withdraw()
        unmap(self.data, self.size)

    cdef char* open_view(self) noexcept:
        """The whole file, copy-on-write, or NULL. Use it only for what is already written."""
        if self.spare_count:
            self.spare_count -= 1
            return self.spare_views[self.spare_count]
        if self.address.descriptor < 0:
            return NULL
        return mapped(self.address.descriptor, self.size, MAP_PRIVATE)

    cdef void close_view(self, char* view, size_t start, size_t stop) noexcept:
        """Only the bytes from `start` to `stop` were used."""
        widen(&start, &stop, self.size)
        if (
            self.address.descriptor >= 0
            and self.spare_count < <int>(sizeof(self.spare_views) // sizeof(char*))
            and not madvise(view + start, stop - start, MADV_DONTNEED)  # which undoes any edits
        ):
            self.spare_views[self.spare_count] = view
            self.spare_count += 1
        else:
            unmap(view, self.size)

    cdef void unmap_pages(self) noexcept:
        """The data stays, but no longer counts in the resident size."""
        madvise(self.data, self.size, MADV_DONTNEED)

    cdef void discard(self, size_t start, size_t stop) noexcept:
        """Free the pages that lie wholly in this range."""
        start, stop = whole_pages(start), whole_pages(stop + 1) - whole_pages(1)
        if start < stop and self.is_ours_alone():
            remove_pages(self.data + start, stop - start)

    cdef bint is_ours_alone(self) noexcept:
        """After a fork, what one process is done with may still be in use in the other."""
        return self.forks == fork_count()

    cdef void withdraw(self) noexcept:
        """No more views, and no more workers. The memory stays."""
        self.address.descriptor = closed(self.address.descriptor)
        while self.spare_count:
            self.spare_count -= 1
            unmap(self.spare_views[self.spare_count], self.size)


@cython.final
@cython.no_gc
cdef class GuardedFile:
    """A worker's mapping of a `MemoryFile`. A stray write to it is a crash, not a wrong frame."""

    def __cinit__(self, FileAddress address):
        cdef char[64] path
        cdef struct_stat status
        self.address = address
        if not self.is_offered():
            return
        cdef int descriptor = open(path_of(address, path), O_RDWR | O_CLOEXEC)
        if descriptor < 0:
            return
        if not fstat(descriptor, &status) and status.st_ino == address.inode:
            self.data = mapped(descriptor, status.st_size, MAP_SHARED)
        close(descriptor)
        if self.data != NULL:
            self.size = status.st_size
            if mprotect(self.data, self.size, PROT_READ) or guard_mapping(self.data, self.size):
                unmap(self.data, self.size)
                self.data, self.size = NULL, 0

    def __dealloc__(self):
        unmap(self.data, self.size)

    cdef bint write(self, size_t start, const char* source, size_t size) except -1:
        """False if it cannot be done."""
        cdef size_t at = start, first = start, stop = start + size
        if start > self.size or size > self.size - start:
            return False
        widen(&first, &stop, self.size)
        if set_writable(self.data + first, stop - first, True):
            return False
        while at < start + size:  # a read maps many small pages at once, and a write only one
            touch(self.data + at)
            at += FAULT_AROUND - at % FAULT_AROUND
        memcpy(self.data + start, source, size)
        if set_writable(self.data + first, stop - first, False):
            PyErr_SetFromErrno(OSError)
        return True

    cdef void unmap_pages(self) noexcept:
        madvise(self.data, self.size, MADV_DONTNEED)

    cdef bint is_offered(self) noexcept:
        """Whether its owner still has it open."""
        cdef char[64] path
        cdef struct_stat status
        return not stat(path_of(self.address, path), &status) and (
            status.st_ino == self.address.inode and status.st_nlink == 0
        )


cdef inline char touch(const volatile char* at) noexcept:
    return at[0]


cdef char* path_of(FileAddress address, char* path) noexcept:
    snprintf(path, 64, b"/proc/%d/fd/%d", address.pid, address.descriptor)
    return path
