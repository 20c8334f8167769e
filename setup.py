"""Builds the Cython modules.

ROLLOUT_CHECKED=1 adds bounds checks, AddressSanitizer and UBSan.
ROLLOUT_PORTABLE=1 selects on Linux the back end that other systems get.
"""

import gc
import multiprocessing
import os
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

if sys.platform == "win32":
    sys.exit("rollout runs on Linux and macOS. On Windows, use WSL2: `wsl --install`.")

PORTABLE = os.environ.get("ROLLOUT_PORTABLE") == "1" or sys.platform != "linux"
CHECKED = os.environ.get("ROLLOUT_CHECKED") == "1"
NUMPY_API = "NPY_1_22_API_VERSION"  # the first with allocators of one's own
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g", "-O1"]
FLAGS = SANITIZE if CHECKED else ["-O2", "-ftree-vectorize", "-g0"]
FLAGS += ["-fno-plt"] * (sys.platform == "linux")  # calls into Python make one jump fewer
FLAGS += os.environ.get("CFLAGS", "").split()  # last, so that they win

# Every module depends on this file, so that a change of back end rebuilds them all.
BACK_END = Path("build/portable.stamp" if PORTABLE else "build/linux.stamp")
if not BACK_END.exists():
    BACK_END.parent.mkdir(exist_ok=True)
    for other in BACK_END.parent.glob("*.stamp"):
        other.unlink()
    BACK_END.touch()

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        depends=[str(path) for path in (BACK_END, *Path("rollout/_os").glob("*.h"))],
        include_dirs=["rollout", numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", NUMPY_API),
            ("NPY_TARGET_VERSION", NUMPY_API),
            ("PORTABLE", str(int(PORTABLE))),
        ],
        extra_compile_args=FLAGS,
        extra_link_args=FLAGS,
    )
    for source in sorted(Path("rollout").rglob("*.pyx"))
]

gc.set_threshold(100_000)  # Cython's syntax trees stay alive, so collecting only costs time
# Processes that are not forked would run this script again, and macOS does not fork safely.
GENERATORS = min(os.cpu_count(), 8) if sys.platform == "linux" else 0
multiprocessing.set_start_method("fork", force=True)

setup(
    ext_modules=cythonize(
        extensions,
        nthreads=GENERATORS,
        build_dir="build/checked" if CHECKED else "build/cython",
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "autotestdict": False,
            "boundscheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
