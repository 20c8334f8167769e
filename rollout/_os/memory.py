"""How much more memory this process can really use."""

from pathlib import Path

from rollout._os.backend import machine


def free_memory(root: Path = Path("/")) -> int:
    """In bytes."""
    return min(machine.memory_left(root))
