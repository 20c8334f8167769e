"""The environment variables of workers."""

import os

_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")
_DEFAULTS = {f"{pool}_NUM_THREADS": "1" for pool in _THREAD_POOLS} | {
    "VECLIB_MAXIMUM_THREADS": "1",  # the BLAS of macOS
    "PYTHONHASHSEED": "0",  # or an env that loops over a set of names would not replay
    "PYTHONUNBUFFERED": "1",  # or what an env printed before it crashed would be lost
}
# With these, MPI would take a worker for the rank that the caller is.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")


def for_workers() -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if not name.startswith(_MPI_PREFIXES)}
    return _DEFAULTS | kept


def mark_descendants() -> str:
    """Set a variable that no other process has, and return its name. Earlier marks stay."""
    name = f"ROLLOUT_WORKER_{os.urandom(8).hex()}"
    os.environ[name] = "1"
    return name
