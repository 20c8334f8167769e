/* The calls that only Linux has. */
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static inline int open_eventfd(void) { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }
static inline void ring_bell(int bell) { eventfd_write(bell, 1); }

/* Edge-triggered: each ring wakes us once, and the bell never has to be read. */
static inline int listen_to(int bell) {
    struct epoll_event event = {EPOLLIN | EPOLLET};
    int listener = epoll_create1(EPOLL_CLOEXEC);
    if (listener < 0 || !epoll_ctl(listener, EPOLL_CTL_ADD, bell, &event)) return listener;
    close(listener);
    return -1;
}

/* Whether the bell has rung since the last call. Returns early on a signal. */
static inline int await_bell(int listener, int64_t timeout_ns) {
    struct epoll_event event;
    return epoll_wait(listener, &event, 1, whole_ms(timeout_ns)) > 0;
}

/* Sleeps while *word is 1. Returns early on a signal. A futex needs no bell. */
static inline void sleep_on(uint64_t *word, int bell, int64_t timeout_ns) {
    struct timespec timeout = {timeout_ns / 1000000000, timeout_ns % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT, 1, &timeout, NULL, 0);
}
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a futex is the low half of its word");

static inline void wake_on(uint64_t *word, int bell) {
    syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* A file in memory that can never shrink, so that no mapping of it can raise SIGBUS. */
static inline int open_memfd(void) {
    int fd = syscall(SYS_memfd_create, "rollout", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0) fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);
    return fd;
}

static inline void discard_pages(int fd, int64_t offset, int64_t size) {
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

/* For every page that a block from malloc touches: realloc cannot grow a mapping that is split. */
static inline void prefer_huge_pages(void *block) {
    uintptr_t start = page_of((uintptr_t)block);
    madvise((void *)start, (uintptr_t)block + block_size(block) - start, MADV_HUGEPAGE);
}

#define move_mapping(old, before, size, to) \
    mremap(old, before, size, MREMAP_MAYMOVE | MREMAP_FIXED, to)
#define remove_pages(start, size) madvise(start, size, MADV_REMOVE)

static inline int become_subreaper(void) { return prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L); }

static inline void kill_at_end_of(pid_t parent) {
    prctl(PR_SET_PDEATHSIG, (long)SIGKILL, 0L, 0L, 0L);
    if (getppid() != parent) raise(SIGKILL);
}

/* Moves this thread onto a CPU, or off it, and leaves its affinity mask as it was. */
static inline void move_thread(int cpu, int onto) {
    cpu_set_t allowed, wanted;
    if ((sched_getcpu() == cpu) == onto) return;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || !CPU_ISSET(cpu, &allowed)) return;
    wanted = allowed;
    if (onto) {
        CPU_ZERO(&wanted);
        CPU_SET(cpu, &wanted);
    } else {
        CPU_CLR(cpu, &wanted);
    }
    if (!sched_setaffinity(0, sizeof wanted, &wanted)) sched_setaffinity(0, sizeof allowed, &allowed);
}
