"""Memory that the caller owns and views privately, and that workers write to under a guard.

It is for the Linux back end. Whatever fails here only means that frames take the rings.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdio cimport snprintf
from libc.string cimport memcpy
from posix.fcntl cimport O_CLOEXEC, O_RDWR, open
from posix.mman cimport MADV_DONTNEED, MAP_PRIVATE, MAP_SHARED, PROT_READ, madvise, mprotect, munmap
from posix.resource cimport RLIMIT_NOFILE, getrlimit, rlimit
from posix.stat cimport fstat, stat, struct_stat
from posix.unistd cimport close, ftruncate, getpid

from rollout._os.calls cimport open_memfd, page_of, remove_pages
from rollout._os.mappings cimport closed
from rollout._os.pages cimport HUGE_PAGE, fork_count, map_file, use_huge_pages, whole_pages


cdef extern from "_os/write_guard.h":
    int protection_key()
    int guard_mapping(void* start, size_t size)
    int set_writable(void* start, size_t size, bint writable)


cdef enum:
    MOST_MAPPINGS = 16384  # of the 65,530 that Linux gives a process
    MAPPINGS_FOR_FILES = 256  # which views leave, so that frames can still be copied from blocks
    LATEST_VIEWS = 16
    FAULT_AROUND = 64 << 10

cdef size_t mappings = 0, descriptors = 0, views_opened = 0
cdef View* latest_views[LATEST_VIEWS]


cdef bint guards_are_quick() noexcept:
    return protection_key() >= 0


def descriptors_are_scarce():
    """Whether the memory files of all pools and roles have a quarter of those that we may open."""
    cdef rlimit limit
    return not getrlimit(RLIMIT_NOFILE, &limit) and descriptors >= limit.rlim_cur // 4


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


cdef View** next_entry() noexcept:
    """That of the oldest among the latest views. If it is still open, it shrinks to what it uses.

    A view of a whole file is quick to read and can be used again. But it takes addresses for the
    whole file, and counts in the resident size by whole huge pages.
    """
    global views_opened
    views_opened += 1
    cdef View** entry = &latest_views[views_opened % LATEST_VIEWS]
    cdef View* kept = entry[0]
    if kept != NULL:
        munmap(kept.data, kept.start)
        munmap(kept.data + kept.stop, kept.size - kept.stop)
        kept.entry = NULL
    return entry


cdef inline void widen(size_t* start, size_t* stop, size_t size) noexcept:
    """To whole huge pages, since a call on part of one splits it."""
    start[0] -= start[0] % HUGE_PAGE
    stop[0] = min(size, (stop[0] + HUGE_PAGE - 1) // HUGE_PAGE * HUGE_PAGE)


cdef MemoryFile new_memory_file(size_t size):
    """Or None."""
    global descriptors
    cdef MemoryFile file = MemoryFile.__new__(MemoryFile)
    cdef struct_stat status
    cdef int descriptor = open_memfd()
    cdef size_t spare = -size % HUGE_PAGE
    file.size = size + spare if spare <= size // 8 else whole_pages(size)
    file.forks, file.address.descriptor = fork_count(), descriptor
    descriptors += descriptor >= 0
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

    cdef bint open_view(self, View* view, size_t start, size_t stop) noexcept:
        """Of these bytes, which must be written already. False if it cannot be done."""
        cdef char* data = NULL
        if self.spare_count:
            self.spare_count -= 1
            data = self.spare_views[self.spare_count]
        elif self.address.descriptor >= 0 and mappings < MOST_MAPPINGS - MAPPINGS_FOR_FILES:
            data = mapped(self.address.descriptor, self.size, MAP_PRIVATE)
        if data == NULL:
            return False
        view[0] = View(data, page_of(start), whole_pages(stop), self.size, next_entry())
        view.entry[0] = view
        return True

    cdef void close_view(self, View* view) noexcept:
        cdef size_t start = view.start, stop = view.stop
        if view.entry == NULL:
            unmap(view.data + start, stop - start)
            return
        view.entry[0] = NULL
        widen(&start, &stop, self.size)
        if (
            self.address.descriptor >= 0
            and self.spare_count < <int>(sizeof(self.spare_views) // sizeof(char*))
            and not madvise(view.data + start, stop - start, MADV_DONTNEED)  # which undoes edits
        ):
            self.spare_views[self.spare_count] = view.data
            self.spare_count += 1
        else:
            unmap(view.data, self.size)

    cdef void unmap_pages(self) noexcept:
        """The data stays, but no longer counts in the resident size."""
        madvise(self.data, self.size, MADV_DONTNEED)

    cdef void discard(self, size_t start, size_t stop) noexcept:
        """Free the pages that lie wholly in this range."""
        start, stop = whole_pages(start), page_of(stop)
        if start < stop and self.is_ours_alone():
            remove_pages(self.data + start, stop - start)

    cdef bint is_ours_alone(self) noexcept:
        """After a fork, what one process is done with may still be in use in the other."""
        return self.forks == fork_count()

    cdef void withdraw(self) noexcept:
        """No more views, and no more workers. The memory stays."""
        global descriptors
        descriptors -= self.address.descriptor >= 0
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
