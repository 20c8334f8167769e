/* Every atomic operation and Linux-only call of the compiled modules. */
#pragma once

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define load_acquire(at) __atomic_load_n(at, __ATOMIC_ACQUIRE)
#define store_release(at, value) __atomic_store_n(at, value, __ATOMIC_RELEASE)
#define swap(at, value) __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST)
#define increment(at) __atomic_add_fetch(at, 1, __ATOMIC_SEQ_CST)
#define replace_if(at, old, value) __sync_bool_compare_and_swap(at, old, value)
#define full_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)

static inline int64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}
#define now_ns() read_clock(CLOCK_MONOTONIC)
#define thread_cpu_ns() read_clock(CLOCK_THREAD_CPUTIME_ID)

/* Sleeps while *word is 1. Returns early on a signal. */
static inline void sleep_on(uint64_t *word, int64_t timeout_ns) {
    struct timespec timeout = {timeout_ns / 1000000000, timeout_ns % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT, 1, &timeout, NULL, 0);
}
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a futex is the low half of its word");

static inline void wake_on(uint64_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0); }

/* A file in memory that can never shrink, so that no mapping of it can raise SIGBUS. */
static inline int open_memory_file(void) {
    int fd = syscall(SYS_memfd_create, "rollout", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0) fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);
    return fd;
}

static inline void discard_pages(int fd, int64_t offset, int64_t size) {
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

#define block_size(block) malloc_usable_size(block)

static inline uintptr_t page_of(uintptr_t address) { return address & -sysconf(_SC_PAGESIZE); }

/* For every page that a block from malloc touches: realloc cannot grow a mapping that is split. */
static inline void prefer_huge_pages(void *block) {
    uintptr_t start = page_of((uintptr_t)block);
    madvise((void *)start, (uintptr_t)block + block_size(block) - start, MADV_HUGEPAGE);
}

/* The kernel may take the pages wholly inside a block, until they are written again. */
static inline void offer_pages(void *block) {
    uintptr_t start = page_of((uintptr_t)block + sysconf(_SC_PAGESIZE));
    madvise((void *)start, page_of((uintptr_t)block + block_size(block)) - start, MADV_FREE);
}

static inline void become_subreaper(void) { prctl(PR_SET_CHILD_SUBREAPER, 1L, 0L, 0L, 0L); }
static inline void kill_at_parents_end(void) { prctl(PR_SET_PDEATHSIG, (long)SIGKILL, 0L, 0L, 0L); }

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

static inline int open_bell(void) { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }
static inline void ring_bell(int fd) { eventfd_write(fd, 1); }
