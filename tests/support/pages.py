"""The code in the README and the docs."""

import re
import subprocess
import sys

from tests import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def programs(fence):
    """By page, its blocks that open with this fence, joined."""
    pattern = re.compile(rf"^```{fence}\n(.*?)^```", re.S | re.M)
    found = {page.name: "\n".join(pattern.findall(page.read_text())) for page in PAGES}
    return {name: code for name, code in found.items() if code}


def run(code, folder):
    (folder / "page.py").write_text(code)
    subprocess.run([sys.executable, "page.py"], cwd=folder, check=True, timeout=120)
