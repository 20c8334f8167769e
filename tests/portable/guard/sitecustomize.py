"""Takes from each Python what it lacks on macOS, and from rollout all that reads /proc."""

import os
import resource
import select
import signal
import sys

_ABSENT = {
    os: "O_PATH O_TMPFILE eventfd memfd_create pidfd_open pipe2 posix_fadvise posix_fallocate"
    " sched_getaffinity sched_setaffinity",
    select: "epoll",
    signal: "SIGRTMAX SIGRTMIN",
}
for module, names in _ABSENT.items():
    for name in names.split():
        vars(module).pop(name, None)
        if name in getattr(module, "__all__", ()):
            module.__all__.remove(name)

sys.modules["rollout._os.linux"] = None
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
