from libc.stdint cimport uint8_t


cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept
        void* (*calloc)(void*, size_t, size_t) noexcept
        void* (*realloc)(void*, void*, size_t) noexcept
        void (*free)(void*, void*, size_t) noexcept

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)


cdef enum:
    HUGE_PAGE = 2 << 20


cdef bint in_use() except -1
cdef void keep_spare_pages(bint wanted) noexcept
cdef size_t whole_pages(size_t size) noexcept
cdef char* map_file(int file, size_t size, int sharing) noexcept
cdef void use_huge_pages(char* data, size_t start, size_t stop) noexcept
cdef size_t fork_count() noexcept
