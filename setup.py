"""Builds the Cython modules. ROLLOUT_CHECKED=1 adds bounds checks, AddressSanitizer and UBSan."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

CHECKED = os.environ.get("ROLLOUT_CHECKED") == "1"
NUMPY_API = "NPY_1_22_API_VERSION"  # the first with allocators of one's own
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g", "-O1"]
FLAGS = SANITIZE if CHECKED else ["-O2", "-ftree-vectorize", "-g0"]
FLAGS += os.environ.get("CFLAGS", "").split()  # last, so that they win

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        depends=["rollout/_os/calls.h"],
        include_dirs=["rollout", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", NUMPY_API), ("NPY_TARGET_VERSION", NUMPY_API)],
        extra_compile_args=FLAGS,
        extra_link_args=FLAGS,
    )
    for source in sorted(Path("rollout").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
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
