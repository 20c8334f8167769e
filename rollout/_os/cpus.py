"""How many CPUs this process can really use."""

import math
from pathlib import Path

from rollout._os.backend import machine, processes

allowed_cpus, current_cpu = machine.allowed_cpus, processes.current_cpu


def usable_cpus(root: Path = Path("/")) -> int:
    return max(1, math.ceil(min(machine.cpu_limits(root))))
