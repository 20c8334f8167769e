"""The code in the README and the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests import ROOT

PAGES = {
    str(page.relative_to(ROOT)): page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
_BLOCK = re.compile(r'^```(.*?)(?: title="(.*)")?\n((?s:.*?))^```$', re.M)


class Block(NamedTuple):
    fence: str
    file: str  # where the page tells the reader to save it, if anywhere
    code: str


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(PAGES[page].read_text())]


def programs(fence):
    """By page, its blocks that open with this fence and name no file, joined."""
    found = {
        page: "\n".join(b.code for b in blocks(page) if b.fence == fence and not b.file)
        for page in PAGES
    }
    return {page: code for page, code in found.items() if code}


def run(code, folder):
    """Returns what it printed."""
    (folder / "page.py").write_text(code)
    return shell("python page.py", folder)


def shell(lines, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-ec", lines],
        cwd=folder,
        env=os.environ | {"PATH": path, "MINARI_DATASETS_PATH": str(folder / "minari")},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
    ).stdout
