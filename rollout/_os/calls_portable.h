/* What takes the place of each call in calls_linux.h. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>

/* A bell is a datagram socket that is connected to itself. If it is full, it has rung already. */
static inline void ring_bell(int bell) { send(bell, "", 1, 0); }
static inline int listen_to(int bell) { return fcntl(bell, F_DUPFD_CLOEXEC, 0); }

static inline int await_bell(int listener, int64_t timeout_ns) {
    struct pollfd event = {listener, POLLIN, 0};
    char ring;
    if (poll(&event, 1, whole_ms(timeout_ns)) <= 0) return 0;
    while (recv(listener, &ring, 1, 0) > 0) {}
    return 1;
}

/* A ring that comes before the sleep stays in the bell. One too many only ends a sleep early. */
static inline void sleep_on(uint64_t *word, int bell, int64_t timeout_ns) { await_bell(bell, timeout_ns); }
static inline void wake_on(uint64_t *word, int bell) { ring_bell(bell); }

static inline void discard_pages(int fd, int64_t offset, int64_t size) {
#ifdef F_PUNCHHOLE
    fpunchhole_t hole = {.fp_offset = offset, .fp_length = size};
    fcntl(fd, F_PUNCHHOLE, &hole);
#endif
}

#ifdef __APPLE__ /* where a debugger becomes the parent of its target */
#define has_lost(parent) (getppid() == 1)
#else
#define has_lost(parent) (getppid() != parent)
#endif

static inline void *watch_parent(void *parent) {
    while (!has_lost((intptr_t)parent)) poll(NULL, 0, 250);
    kill(0, SIGKILL);
    return NULL;
}

/* The thread needs no GIL. It inherits the mask of signals, so all must be blocked. */
static inline void kill_at_end_of(pid_t parent) {
    pthread_t thread;
    if (!pthread_create(&thread, NULL, watch_parent, (void *)(intptr_t)parent)) pthread_detach(thread);
}

/* These only gain speed. */
static inline void prefer_huge_pages(void *block) {}
static inline void move_thread(int cpu, int onto) {}

/* These are never reached: `portable/` has other ways, and `pages` maps nothing. */
static inline int unsupported(void) { return errno = ENOSYS, -1; }
#define open_eventfd() unsupported()
#define open_memfd() unsupported()
#define become_subreaper() unsupported()
#define move_mapping(old, before, size, to) MAP_FAILED
#define remove_pages(start, size) unsupported()
