/* Every atomic operation and system call of the compiled modules. The back ends have the rest. */
#pragma once

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <malloc/malloc.h>
#define block_size(block) malloc_size(block)
#define STEADY_CLOCK CLOCK_UPTIME_RAW /* its CLOCK_MONOTONIC runs on while the lid is closed */
#else
#include <malloc.h>
#define block_size(block) malloc_usable_size(block)
#define STEADY_CLOCK CLOCK_MONOTONIC
#endif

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
#define now_ns() read_clock(STEADY_CLOCK)
#define thread_cpu_ns() read_clock(CLOCK_THREAD_CPUTIME_ID)

static inline int whole_ms(int64_t ns) { return (ns + 999999) / 1000000; }

static inline uintptr_t page_of(uintptr_t address) { return address & -sysconf(_SC_PAGESIZE); }

/* The kernel may take the pages wholly inside a block, until they are written again. */
static inline void offer_pages(void *block) {
    uintptr_t start = page_of((uintptr_t)block + sysconf(_SC_PAGESIZE));
    madvise((void *)start, page_of((uintptr_t)block + block_size(block)) - start, MADV_FREE);
}

#if PORTABLE
#include "calls_portable.h"
#else
#include "calls_linux.h"
#endif
