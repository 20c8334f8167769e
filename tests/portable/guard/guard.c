/* Preloaded, this makes the calls fail that macOS lacks, and gives shared memory its limits. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/futex.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int fail(int error) { return errno = error, -1; }

#define ABSENT(name)                         \
    int absent_##name(void) __asm__(#name);  \
    int absent_##name(void) { return fail(ENOSYS); }
ABSENT(epoll_create)
ABSENT(epoll_create1)
ABSENT(eventfd)
ABSENT(fallocate)
ABSENT(fallocate64)
ABSENT(memfd_create)
ABSENT(prctl)
ABSENT(sched_getcpu)
ABSENT(sched_setaffinity)
ABSENT(sync_file_range)

int absent_fallocate_or_fadvise(void) { return ENOSYS; }
#define RETURNS_ERROR(name) \
    int absent_##name(void) __asm__(#name) __attribute__((alias("absent_fallocate_or_fadvise")));
RETURNS_ERROR(posix_fadvise64)
RETURNS_ERROR(posix_fallocate64)

void *mremap(void *old, size_t before, size_t size, int flags, ...) { return fail(ENOSYS), MAP_FAILED; }

int madvise(void *start, size_t size, int advice) {
    return advice > MADV_FREE ? fail(EINVAL) : REAL(madvise)(start, size, advice);
}

/* Libraries keep their private futexes. */
long syscall(long number, ...) {
    long a[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(arguments, long);
    va_end(arguments);
    int shared_futex = number == SYS_futex && !(a[1] & FUTEX_PRIVATE_FLAG);
    if (shared_futex || number == SYS_memfd_create || number == SYS_pidfd_open) return fail(ENOSYS);
    return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

int socketpair(int family, int type, int protocol, int ends[2]) {
    if ((type & 0xf) == SOCK_SEQPACKET) return fail(EPROTONOSUPPORT);
    return REAL(socketpair)(family, type, protocol, ends);
}

/* The size of an object of POSIX shared memory that has been unlinked, or -1 for any other file. */
static off_t segment_size(int fd) {
    struct stat file, folder;
    if (fd < 0 || fstat(fd, &file) || file.st_nlink || stat("/dev/shm", &folder)) return -1;
    return file.st_dev == folder.st_dev ? file.st_size : -1;
}

int ftruncate64(int fd, off64_t size) {
    return segment_size(fd) > 0 ? fail(EINVAL) : REAL(ftruncate64)(fd, size);
}

ssize_t pread64(int fd, void *data, size_t size, off64_t offset) {
    return segment_size(fd) >= 0 ? fail(ESPIPE) : REAL(pread64)(fd, data, size, offset);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    return segment_size(fd) >= 0 ? fail(ESPIPE) : REAL(pwrite64)(fd, data, size, offset);
}

/* Apple's CPUs have pages of 16 KB. */
void *mmap64(void *at, size_t size, int access, int flags, int fd, off64_t offset) {
    int private = flags & MAP_PRIVATE && !(flags & MAP_ANONYMOUS);
    if (offset % 16384 || (private && segment_size(fd) >= 0)) return fail(EINVAL), MAP_FAILED;
    return REAL(mmap64)(at, size, access, flags, fd, offset);
}
