"""Uses the memory of large columns again, once their last view is gone.

malloc hands a large block straight back to the kernel, and filling a fresh one costs several times
as much as the copy into it. So such arrays get a NumPy allocator (NEP 49) that keeps a few spares.
NumPy calls it with the GIL held.
"""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.stdlib cimport calloc, free, llabs, realloc
from libc.string cimport strcpy

from rollout._os.pages cimport (
    PyDataMem_Handler,
    PyDataMem_SetHandler,
    PyDataMemAllocator,
    in_use,
    keep_spare_pages,
)
from rollout._os.calls cimport block_size, offer_pages, prefer_huge_pages
from rollout._codec.values cimport is_plain_array, new_array

cnp.import_array()


cdef enum:
    LARGE = 4 << 20
    MOST_SPARES = 8

cdef void* spares[MOST_SPARES]
cdef int spare_count = 0
cdef bint keeping = False


def keep_spares(bint wanted):
    """Turned off, it frees those that there are."""
    global keeping, spare_count
    keeping = wanted
    keep_spare_pages(wanted)
    while spare_count and not wanted:
        spare_count -= 1
        free(spares[spare_count])


cdef cnp.ndarray new_column(int ndim, cnp.npy_intp* shape, int type_number, size_t size):
    if size < LARGE or in_use():
        return new_array(ndim, shape, type_number)
    usual = PyDataMem_SetHandler(capsule)
    try:
        return new_array(ndim, shape, type_number)
    finally:
        PyDataMem_SetHandler(usual)


cdef inline long long misfit(void* block, size_t size) noexcept:
    return llabs(<long long>(block_size(block) - size))


def copy_column(cnp.ndarray array not None):
    if not is_plain_array(array):
        return array.copy()
    cdef cnp.ndarray copy = new_column(
        array.ndim, cnp.PyArray_DIMS(array), cnp.PyArray_TYPE(array), cnp.PyArray_NBYTES(array)
    )
    cnp.PyArray_CopyInto(copy, array)
    return copy


cdef void* allocate(void* _, size_t size) noexcept:
    """Any spare is resized before a new block is made, so there are never more than were in use."""
    global spare_count
    cdef int index, best = 0
    cdef void* block = NULL
    for index in range(1, spare_count):
        if misfit(spares[index], size) < misfit(spares[best], size):
            best = index
    if spare_count:
        spare_count -= 1
        block, spares[best] = spares[best], spares[spare_count]
    cdef void* resized = realloc(block, size)
    if resized == NULL:
        free(block)
    else:
        prefer_huge_pages(resized)
    return resized


cdef void* allocate_zeros(void* _, size_t count, size_t size) noexcept:
    return calloc(count, size)


cdef void* resize(void* _, void* block, size_t size) noexcept:
    return realloc(block, size)


cdef void release(void* _, void* block, size_t _size) noexcept:
    global spare_count
    if keeping and spare_count < MOST_SPARES and block_size(block) >= LARGE:
        offer_pages(block)
        spares[spare_count] = block
        spare_count += 1
    else:
        free(block)


cdef PyDataMem_Handler handler
strcpy(handler.name, b"rollout")
handler.version = 1
handler.allocator = PyDataMemAllocator(NULL, allocate, allocate_zeros, resize, release)
cdef object capsule = PyCapsule_New(&handler, "mem_handler", NULL)
