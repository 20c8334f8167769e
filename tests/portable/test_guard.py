"""The guard that `run` sets is one that the Linux back end cannot pass."""

import ast
import os
import re
import subprocess
import sys

import pytest

from rollout._os.backend import PORTABLE
from tests import ROOT
from tests.support.helpers import output_of

GUARD = ROOT / "tests/portable/guard"
PACKAGE = ROOT / "rollout"


@pytest.mark.linux
def test_each_call_of_the_linux_back_end_fails_under_the_guard(tmp_path):
    library = tmp_path / "guard.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, GUARD / "guard.c", "-ldl"], check=True)
    source = """
        import os, time
        from rollout._os.backend import files
        from rollout._shm import Channel, Doorbell
        def file():
            return os.open(".", os.O_TMPFILE | os.O_RDWR)
        for call in (files.bell, files.memory_file, lambda: files.allocate(file(), 0, 1), Doorbell):
            try:
                call()
            except OSError as error:
                print(error.strerror)
        os.ftruncate(segment := file(), 1 << 20)
        print(Channel(segment, file()).wait(0, 10**12))  # a futex would sleep for 1,000 s
    """
    output = output_of(source, env=os.environ | {"LD_PRELOAD": str(library)}, cwd=tmp_path)
    assert output == "Function not implemented\n" * 4 + "False\n"


@pytest.mark.linux
def test_the_linux_back_end_cannot_be_imported_under_the_guard():
    command = [sys.executable, "-c", "import rollout._os.backend"]
    search = os.pathsep.join(map(str, [ROOT, GUARD]))
    result = subprocess.run(command, env={"PYTHONPATH": search}, capture_output=True, text=True)
    assert "ModuleNotFoundError" in result.stderr and "rollout._os.linux" in result.stderr


def test_nothing_else_names_a_file_of_the_kernel():
    named = re.compile(r"""["']/?(proc|sys)\b[/"']|["']/dev/shm""")
    sources = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyx"), *PACKAGE.rglob("*.h")]
    sources.remove(PACKAGE / "_os/memory_files.pyx")  # only to open a memfd, so only on Linux
    folders = {path.parent for path in sources if named.search(path.read_text())}
    assert folders == {PACKAGE / "_os/linux"}


def test_both_back_ends_have_the_same_functions():
    def signatures(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        return {
            f"{function.name}({ast.unparse(function.args)}) -> {ast.unparse(function.returns)}"
            for function in functions
            if not function.name.startswith("_")
        }

    for name in ("descendants.py", "files.py", "machine.py", "processes.py"):
        linux, portable = (
            signatures(PACKAGE / "_os" / end / name) for end in ("linux", "portable")
        )
        assert linux == portable


def test_only_the_portable_back_end_imports_psutil():
    source = "import sys, rollout._worker.main, rollout._pool.pool; print('psutil' in sys.modules)"
    assert output_of(source) == f"{PORTABLE}\n"


def test_windows_is_pointed_to_wsl():
    for code in ("import rollout", "exec(open('setup.py').read())"):
        command = [
            sys.executable,
            "-c",
            f"import multiprocessing, sys; sys.platform = 'win32'; {code}",
        ]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 1 and "use WSL2" in result.stderr
