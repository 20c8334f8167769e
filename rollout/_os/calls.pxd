from libc.stdint cimport int64_t, uint64_t


cdef extern from "_os/calls.h" nogil:
    const bint PORTABLE
    const int MSG_NOSIGNAL
    uint64_t load_acquire(uint64_t* at)
    void store_release(uint64_t* at, uint64_t value)
    uint64_t swap(uint64_t* at, uint64_t value)
    uint64_t increment(uint64_t* at)
    bint replace_if(uint64_t* at, uint64_t old, uint64_t value)
    void full_fence()
    int64_t now_ns()
    int64_t thread_cpu_ns()
    void sleep_on(uint64_t* word, int bell, int64_t timeout_ns)
    void wake_on(uint64_t* word, int bell)
    int open_memfd()
    void discard_pages(int fd, int64_t offset, int64_t size)
    size_t block_size(void* block)
    void prefer_huge_pages(void* block)
    size_t page_of(size_t address)
    void offer_pages(void* block)
    void* move_mapping(void* old, size_t before, size_t size, void* to)
    void remove_pages(void* start, size_t size)
    int become_subreaper()
    void kill_at_end_of(int parent)
    void move_thread(int cpu, bint onto)
    int open_eventfd()
    void ring_bell(int bell)
    int listen_to(int bell)
    bint await_bell(int listener, int64_t timeout_ns)

cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef inline bint poll_again(int64_t deadline, int64_t* rest_until) noexcept nogil:
    """Let others run for a moment. False when it is time to sleep instead.

    A yield to a busy stranger loses a whole time slice, where a sleeper would be woken at once.
    So after a long yield we do not poll for a while.
    """
    cdef int64_t lost, now = now_ns()
    if now >= deadline or now < rest_until[0]:
        return False
    sched_yield()
    lost = now_ns() - now
    if lost > 1_500_000:
        rest_until[0] = now + lost + min(8 * lost, 50_000_000)
    return True
