from libc.stdint cimport int64_t, uint64_t


cdef extern from "_sys.h" nogil:
    uint64_t load_acquire(uint64_t* at)
    void store_release(uint64_t* at, uint64_t value)
    uint64_t swap(uint64_t* at, uint64_t value)
    uint64_t increment(uint64_t* at)
    bint replace_if(uint64_t* at, uint64_t old, uint64_t value)
    void full_fence()
    int64_t now_ns()
    void sleep_on(uint64_t* word, int64_t timeout_ns)
    void wake_on(uint64_t* word)
    int open_memory_file()
    void discard_pages(int fd, int64_t offset, int64_t size)
    int open_process(int pid)
    int open_bell()
    void ring_bell(int fd)

cdef extern from "<sched.h>" nogil:
    int sched_yield()
