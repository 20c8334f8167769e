/* Mappings that only the thread inside a guard can write to. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__) && !PORTABLE
#include <sys/syscall.h>

/* A protection key, or -1. Switching it takes nanoseconds, where mprotect takes microseconds. */
static inline int protection_key(void) {
    static int key = -2;
    if (key == -2) key = syscall(SYS_pkey_alloc, 0, 2 /* PKEY_DISABLE_WRITE */);
    return key;
}

static inline int guard_mapping(void *start, size_t size) {
    if (protection_key() < 0) return 0;
    return syscall(SYS_pkey_mprotect, start, size, PROT_READ | PROT_WRITE, protection_key());
}

static inline void switch_key(int writable) {
    uint32_t rights, shift = 2 * protection_key();
    __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "edx");
    rights = (rights & ~(3u << shift)) | (writable ? 0 : 2u << shift);
    __asm__ volatile("wrpkru" : : "a"(rights), "c"(0), "d"(0) : "memory");
}
#else
#define protection_key() (-1)
#define guard_mapping(start, size) 0
#define switch_key(writable) ((void)0)
#endif

/* For whole pages of a read-only mapping that has been through guard_mapping. */
static inline int set_writable(void *start, size_t size, int writable) {
    if (protection_key() < 0) return mprotect(start, size, PROT_READ | (writable ? PROT_WRITE : 0));
    switch_key(writable);
    return 0;
}
