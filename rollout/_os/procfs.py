"""What the back end tells about processes."""

from rollout._os.backend import processes
from rollout._os.usage import Usage

current_cpu, usage_of = processes.current_cpu, processes.usage_of
__all__ = ["Usage", "current_cpu", "usage_of"]
