"""The code in the README and the docs runs as it stands, and their links lead somewhere."""

import re
import signal
import subprocess
import sys
import zipfile

import pytest

from tests import ROOT
from tests.support.pages import PAGES, blocks, programs, run, shell

PYTHON, SHELL, CONFIGS = programs("python"), programs("sh"), programs("toml")
TUTORIAL, OFF_POLICY, SLURM = (
    f"docs/{name}.md" for name in ("tutorial", "recipes/off-policy", "recipes/slurm")
)


def follow(page, folder):
    """Do as a reader would, in a folder that stands for a clone. Returns what Python printed."""
    (folder / "examples").symlink_to(ROOT / "examples")
    printed = run(PYTHON[page], folder) if page in PYTHON else ""
    if page in CONFIGS:
        (folder / "run.toml").write_text(CONFIGS[page])
        shell("rollout collect run.toml", folder)
    if page in SHELL:
        shell(SHELL[page], folder)
    return printed


@pytest.mark.parametrize(
    "page", sorted({*PYTHON, *SHELL, *CONFIGS} - {TUTORIAL, OFF_POLICY, SLURM})
)
def test_the_code_of_a_page_runs(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.long
def test_the_tutorial_ends_with_a_trained_agent_and_its_curve(tmp_path):
    score = re.search(r"scores (\d+) of 500", follow(TUTORIAL, tmp_path))
    assert int(score[1]) >= 475
    assert zipfile.is_zipfile(tmp_path / "agent.pt")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_off_policy_recipe_learns(tmp_path):
    assert float(follow(OFF_POLICY, tmp_path)) == 1  # random play gets 0.014


def test_the_slurm_job_stops_at_sigterm_and_resumes(tmp_path):
    [script] = [block for block in blocks(SLURM) if block.file]
    (tmp_path / script.file).write_text(script.code)
    command = [sys.executable, "-u", script.file, str(10**12)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        stopped = job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        stopped += job.stdout.read()
    assert job.returncode == 0

    before = int(stopped.split()[-2])

    # The job script, with a target that one more update reaches. A fresh run would need more.
    resumed = shell(re.sub(r"\d+$", str(before + 1), SHELL[SLURM].strip()), tmp_path)
    assert resumed == f"{before + 16 * 64} steps\n"


@pytest.mark.parametrize("page", PAGES)
def test_every_block_has_a_fence_that_the_tests_know(page):
    # `py` runs under tests/ray. `bash` installs things or needs a cluster, so it is only parsed.
    known = {"python", "python numpy1", "sh", "toml", "text", "py", "bash"}
    for block in blocks(page):
        assert block.fence in known
        assert block.fence != "py" or page == "docs/cluster.md"
        assert not block.file or page == SLURM
        if block.fence == "bash":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_files(page):
    path = ROOT / page
    targets = re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []


def test_the_pages_that_the_source_names_exist():
    sources = (file for file in (ROOT / "rollout").rglob("*") if file.suffix in {".py", ".pyx"})
    named = {page for file in sources for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and named - set(PAGES) == set()


def test_every_example_has_a_link_and_a_test():
    manual = "".join(page.read_text() for page in PAGES.values())
    tests = "".join(
        file.read_text()
        for folder in ("docs", "numpy1")
        for file in (ROOT / "tests" / folder).glob("test_*.py")
    )
    for script in ROOT.glob("examples/*.py"):
        assert f"examples/{script.name})" in manual
        assert re.search(rf'"(examples/)?{script.stem}(\.py)?"|import {script.stem}\b', tests)
