"""The lint that keeps the packages in order, and system calls in `_os/`."""

import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).parents[1] / "tools" / "check_imports.py"

BAD = {
    "_codec/upward.py": "from rollout._pool.pool import Pool",
    "_codec/upward.pyi": "import rollout.drivers.base",
    "_codec/upward.pyx": "from rollout._shm cimport (\n    Ring,\n)",
    "_data/upward.pxd": "cimport rollout._scheduler.state as state",
    "_data/relative.py": "from .._pool import pool",
    "_data/public_name.py": "from rollout import Pool",
    "dataset/sibling.py": "def late(): from rollout import torch",
    "runs/signals.py": "import time, signal",
    "runs/call.py": "os.fsync(3)",
    "runs/imported_call.py": "from os import kill",
    "runs/renamed.py": "import os as system",
    "_shm.pyx": "from posix.mman cimport mmap",
    "_worker/header.pyx": 'cdef extern from "<sched.h>":\n    int sched_yield()',
}
GOOD = {
    "_os/calls.pyx": "from posix.mman cimport mmap\nimport signal\nos.fork()",
    "_pool/downward.pyx": "from rollout._shm cimport Ring\nfrom rollout import _tree, errors",
    "_pool/own.py": "from . import pool\nfrom rollout._os import signals",
    "runs/portable.py": "import os\nos.environ, os.path.lexists, infos.close()",
    "runs/message.py": 'text = "lost; import it, or os.kill it"',
    "runs/prose.py": '"""No os.fork here, nor:\nimport signal\n"""\nx = 1  # as os.kill does',
}


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(f"# A first line.\n{text}\n")
    return subprocess.run([sys.executable, TOOL, root], capture_output=True, text=True)


def test_each_fault_is_named_with_its_line(tmp_path):
    result = check(tmp_path, BAD | GOOD)
    places = [line.partition(": ")[0] for line in result.stderr.splitlines()]
    assert result.returncode == 1
    assert sorted(places) == sorted(f"{tmp_path / name}:2" for name in BAD)


def test_code_in_order_passes(tmp_path):
    result = check(tmp_path, GOOD)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_new_package_must_be_given_a_level(tmp_path):
    assert "keras has no place" in check(tmp_path, {"keras/policy.py": ""}).stderr
