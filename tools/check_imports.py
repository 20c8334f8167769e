"""Checks that packages import only those below them, and that only `_os/` makes system calls.

It reads the text, since no Python linter sees Cython's `cimport`. Usage: check_imports.py [PACKAGE]
"""

import ast
import re
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

# From low to high. Those that share a level may not import each other.
LEVELS = [
    *("errors _tree", "_os", "_codec", "_shm", "_inheritance", "_protocol", "_data", "drivers"),
    *("_worker", "_scheduler", "_pool", "_collect", "adapters dataset jax onnx", "torch"),
    *("actors", "ray", "runs", "cli", "__init__ __main__"),
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names.split()}

SYSTEM_MODULES = re.compile(
    r"(fcntl|mmap|posix|posix_ipc|resource|select|selectors|signal|socket|subprocess|libc\.signal)\b"
)
PORTABLE_OS = {"PathLike", "SEEK_CUR", "environ", "fspath", "getpid", "path", "urandom"}

# Docstrings, comments and strings, but for the name of a C header.
_PROSE = re.compile(r'''""".*?"""|#[^\n]*|(?<!extern from )("|')(?:\\.|[^\\\n])*?\1''', re.DOTALL)
_IMPORT = re.compile(r"(?:^|[:;]) *((?:from +\S+ +)?c?import +(?:\([^)]*\)|[\w .,*]+))", re.M)
_OS_NAME = re.compile(r"(?<![\w.])os\.\w+")
_SYSTEM_HEADER = re.compile(r'cdef extern from "(?!Python\.h|numpy/)([^"]+)"')


def uses(code: str, package: str) -> Iterator[tuple[int, str]]:
    """The offset and full name of everything imported or taken from `os`, and of C headers."""
    for match in _IMPORT.finditer(code):
        (node,) = ast.parse(re.sub(r"\bcimport\b", "import", match[1])).body
        prefix = ""
        if isinstance(node, ast.ImportFrom):
            prefix = resolve_name("." * node.level + (node.module or ""), package) + "."
        for alias in node.names:
            hides_os = not prefix and alias.name == "os" and alias.asname
            yield match.start(1), "os.*" if hides_os else prefix + alias.name
    for match in _OS_NAME.finditer(code):
        yield match.start(), match[0]
    for match in _SYSTEM_HEADER.finditer(code):
        yield match.start(), f"<{match[1].strip('<>')}>"


def fault(home: str, name: str) -> str | None:
    """What is wrong with using `name` in the package or module `home`."""
    top, second, *_ = *name.split("."), ""
    is_os_call = top == "os" and second not in {"", *PORTABLE_OS}
    if top == "rollout":
        used = second if second in LEVEL_OF else "__init__"
        if used != home and LEVEL_OF[used] >= LEVEL_OF[home]:
            return f"{home} may not import {name}, which is not below it"
    elif home != "_os" and (SYSTEM_MODULES.match(name) or is_os_call or name[0] == "<"):
        return f"only _os may use {name}"
    return None


def faults(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*")):
        if path.suffix not in (".py", ".pyi", ".pyx", ".pxd"):
            continue
        parts = path.relative_to(root).with_suffix("").parts
        if parts[0] not in LEVEL_OF:
            yield f"{path}:1: {parts[0]} has no place in LEVELS of {__file__}"
            continue
        code = _PROSE.sub(lambda prose: "\n" * prose[0].count("\n"), path.read_text())
        for offset, name in uses(code, ".".join(["rollout", *parts[:-1]])):
            if problem := fault(parts[0], name):
                line = 1 + code.count("\n", 0, offset)
                yield f"{path}:{line}: {problem}"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "rollout"
    sys.exit("\n".join(faults(root)) or 0)
