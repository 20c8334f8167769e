"""Gives the caller a copy of an array that takes no memory until it is written to.

Inside `copy_on_write()`, NumPy puts large arrays in a memfd that is mapped twice: shared, for the
array itself, and private, for `lend`. The descriptor is closed at once. NumPy calls the allocator
(NEP 49) with the GIL held.

The portable back end maps and lends nothing, since a private mapping need not show what is written
to its file later.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcpy, memmove, strcpy
from posix.mman cimport (
    MADV_DONTNEED,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_NONE,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)
from posix.types cimport off_t
from posix.unistd cimport close, ftruncate

from rollout._os.calls cimport PORTABLE, move_mapping, open_memfd, remove_pages

cnp.import_array()

cdef extern from "<unistd.h>":
    enum: _SC_PAGESIZE
    long sysconf(int)

cdef extern from "<pthread.h>":
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)

cdef extern from "numpy/arrayobject.h":
    void* PyArray_HANDLER(cnp.ndarray)
    object PyDataMem_GetHandler()
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*
    )


cdef enum:
    HEADER_BYTES = 64
    LEAST_BYTES = 32 << 10  # a mapping wastes up to a page
    # Linux gives a process 65,530 mappings. Half of ours are reserved for large arrays.
    MOST_MAPPED = 16384
    LARGE_BYTES = 1 << 20
    MOST_SPARES = 8
    MOST_SPARE_BYTES = 256 << 20  # but for the latest
    # Advice since Linux 5.14 and 6.1. Where it is refused, only speed is lost.
    POPULATE_READ = 22
    COLLAPSE = 25


cdef struct Block:  # stands before an array's data
    size_t size  # with this header
    char* private  # NULL if the block is from malloc
    size_t forks  # how many there had been when it was mapped


cdef Block* spares[MOST_SPARES]  # filling fresh pages costs several times the copy into them
cdef size_t spare_count = 0, spare_bytes = 0, mapped = 0, forks = 0
cdef bint keeping = False


@cython.final
cdef class copy_on_write:
    """Arrays made in here are for `lend` alone: a forked child would share their memory.

    It is compiled, so that Ctrl-C cannot leave it half entered or left.
    """

    cdef object usual

    def __enter__(self):
        self.usual = PyDataMem_GetHandler() if PORTABLE else PyDataMem_SetHandler(capsule)

    def __exit__(self, *error):
        PyDataMem_SetHandler(self.usual)


def worth_mapping(size_t size):
    return size >= LEAST_BYTES and not PORTABLE


def lend(cnp.ndarray array not None):
    """A copy that shares the pages of `array`, which must never change again. Or None."""
    cdef Block* block = mapped_block(array)
    if block == NULL:
        return None
    dtype = array.dtype
    Py_INCREF(dtype)
    cdef cnp.ndarray lent = PyArray_NewFromDescr(
        cnp.ndarray,
        dtype,
        cnp.PyArray_NDIM(array),
        cnp.PyArray_DIMS(array),
        NULL,
        block.private + HEADER_BYTES,
        cnp.NPY_ARRAY_CARRAY,
        NULL,
    )
    cnp.set_array_base(lent, (array,))  # in a tuple, or NumPy would take it for a view
    unmap_pages(array)
    return lent


def unmap_pages(array):
    """The data stays, but no longer counts a second time in the resident size."""
    cdef Block* block = mapped_block(array) if isinstance(array, cnp.ndarray) else NULL
    if block != NULL:
        madvise(block, block.size, MADV_DONTNEED)


cdef bint in_use() except -1:
    return PyDataMem_GetHandler() is capsule


cdef void keep_spare_pages(bint wanted) noexcept:
    global keeping
    keeping = wanted
    while spare_count and not wanted:
        unmap(take_spare(0))


cdef Block* mapped_block(cnp.ndarray array) except? NULL:
    base = cnp.get_array_base(array)
    cdef cnp.ndarray owner = base if isinstance(base, cnp.ndarray) else array
    if PyArray_HANDLER(owner) != <void*>capsule or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        return NULL
    cdef Block* block = block_of(cnp.PyArray_DATA(owner))
    return block if block.private and cnp.PyArray_DATA(array) == data_of(block) else NULL


cdef inline Block* block_of(void* data) noexcept:
    return <Block*>(<char*>data - HEADER_BYTES)


cdef inline void* data_of(Block* block) noexcept:
    return <char*>block + HEADER_BYTES if block else NULL


cdef size_t whole_pages(size_t size) noexcept:
    cdef size_t page = sysconf(_SC_PAGESIZE)
    return (size + page - 1) // page * page


cdef char* reserve(size_t size) noexcept:
    """Addresses, or NULL. They start at a huge page if one fits; else they share a page table."""
    cdef size_t slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    cdef void* found = mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if found == MAP_FAILED:
        return NULL
    if not slack:
        return <char*>found
    cdef size_t skipped = -<size_t>found % HUGE_PAGE
    munmap(found, skipped)
    munmap(<char*>found + skipped + size, slack - skipped)
    return <char*>found + skipped


cdef char* map_file(int file, size_t size, int sharing) noexcept:
    cdef char* at = reserve(size)
    if at and mmap(at, size, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, file, 0) == MAP_FAILED:
        munmap(at, size)
        return NULL
    return at


cdef char* resize_mapping(char* old, size_t before, size_t size) noexcept:
    if size <= before:
        munmap(old + size, before - size)
        return old
    cdef char* at = reserve(size)
    if at and move_mapping(old, before, size, at) == MAP_FAILED:
        munmap(at, size)
        return NULL
    return at


cdef void use_huge_pages(char* data, size_t start, size_t stop) noexcept:
    """Small pages take ten times as long to fill, and Linux gives a memfd no others unasked."""
    start -= start % HUGE_PAGE
    while start + HUGE_PAGE <= stop:
        madvise(data + start, 1, POPULATE_READ)  # an empty range cannot be collapsed
        if madvise(data + start, HUGE_PAGE, COLLAPSE):
            return
        start += HUGE_PAGE


cdef Block* map_block(size_t size) noexcept:
    global mapped
    if mapped >= <size_t>(MOST_MAPPED if size >= LARGE_BYTES else MOST_MAPPED // 2):
        return NULL
    cdef int file = open_memfd()
    if file < 0:
        return NULL
    cdef char* shared = NULL
    if ftruncate(file, <off_t>1 << 46) == 0:  # sparse, so that the mappings can grow
        shared = map_file(file, size, MAP_SHARED)
    cdef char* private = map_file(file, size, MAP_PRIVATE) if shared else NULL
    close(file)
    if private == NULL:
        if shared:
            munmap(shared, size)
        return NULL
    mapped += 1
    (<Block*>shared)[0] = Block(size, private, forks)
    use_huge_pages(shared, 0, size)
    return <Block*>shared


cdef Block* remap(Block* block, size_t size) noexcept:
    """NULL if that fails, and the block is then as it was."""
    cdef size_t before = block.size
    if size < before:
        remove_pages(<char*>block + size, before - size)
    cdef char* private = resize_mapping(block.private, before, size)
    if private == NULL:
        return NULL
    block.private = private
    block = <Block*>resize_mapping(<char*>block, before, size)
    if block == NULL:
        resize_mapping(private, size, before)
        return NULL
    block.size = size
    use_huge_pages(<char*>block, before, size)
    return block


cdef void unmap(Block* block) noexcept:
    global mapped
    mapped -= 1
    munmap(block.private, block.size)
    munmap(block, block.size)


cdef Block* take_spare(size_t index) noexcept:
    global spare_count, spare_bytes
    cdef Block* block = spares[index]
    spare_count -= 1
    spare_bytes -= block.size
    memmove(&spares[index], &spares[index + 1], (spare_count - index) * sizeof(Block*))
    return block


cdef Block* reuse(size_t size) noexcept:
    cdef size_t index
    cdef Block* block
    cdef Block* resized
    for index in range(spare_count):
        if spares[index].forks == forks and size // 2 <= spares[index].size <= 2 * size:
            block = take_spare(index)
            resized = remap(block, size)
            if resized == NULL:
                unmap(block)
            return resized
    return NULL


cdef void* from_heap(void* memory, size_t size) noexcept:
    if memory != NULL:
        (<Block*>memory)[0] = Block(HEADER_BYTES + size, NULL, 0)
    return data_of(<Block*>memory)


cdef void* allocate(void* _, size_t size) noexcept:
    cdef Block* block = NULL
    if size >= LEAST_BYTES:
        block = reuse(whole_pages(HEADER_BYTES + size))
        if block == NULL:
            block = map_block(whole_pages(HEADER_BYTES + size))
    return data_of(block) if block else from_heap(malloc(HEADER_BYTES + size), size)


cdef void* allocate_zeros(void* _, size_t count, size_t size) noexcept:
    return from_heap(calloc(1, HEADER_BYTES + count * size), count * size)


cdef void* resize(void* context, void* data, size_t size) noexcept:
    cdef Block* block = block_of(data)
    if block.private and block.forks == forks and size >= LEAST_BYTES:
        return data_of(remap(block, whole_pages(HEADER_BYTES + size)))
    if not block.private and (size < LEAST_BYTES or block.size >= HEADER_BYTES + LEAST_BYTES):
        return from_heap(realloc(block, HEADER_BYTES + size), size)
    cdef void* moved = allocate(context, size)
    if moved != NULL:
        memcpy(moved, data, min(size, block.size - HEADER_BYTES))
        release(context, data, 0)
    return moved


cdef void release(void* _, void* data, size_t _size) noexcept:
    global spare_count, spare_bytes
    if data == NULL:
        return
    cdef Block* block = block_of(data)
    if not block.private:
        free(block)
    elif keeping and block.forks == forks and not madvise(block.private, block.size, MADV_DONTNEED):
        while spare_count == MOST_SPARES or spare_bytes > MOST_SPARE_BYTES:
            unmap(take_spare(0))
        madvise(block, block.size, POPULATE_READ)
        spares[spare_count] = block
        spare_count += 1
        spare_bytes += block.size
    else:
        unmap(block)


cdef size_t fork_count() noexcept:
    return forks


cdef void before_fork() noexcept:
    """Parent and child will see the same files, so neither may reuse or resize one."""
    global forks
    forks += 1


cdef PyDataMem_Handler handler
strcpy(handler.name, b"rollout copy-on-write")
handler.version = 1
handler.allocator = PyDataMemAllocator(NULL, allocate, allocate_zeros, resize, release)
cdef object capsule = PyCapsule_New(&handler, "mem_handler", NULL)
pthread_atfork(before_fork, NULL, NULL)
