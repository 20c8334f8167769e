"""SB3's own tests of its vector envs, with our class in the place of `SubprocVecEnv`."""

import os
import subprocess
import sys
import tarfile
from importlib.metadata import version
from xml.etree import ElementTree

import pytest

from tests import ROOT

CONFTEST = """
import cloudpickle
from stable_baselines3.common import vec_env

from rollout.adapters.sb3 import VecEnv

vec_env.SubprocVecEnv = VecEnv


def pytest_collection_modifyitems(items):
    assert items[0].module.SubprocVecEnv is VecEnv
    # Or every worker would spend seconds importing the tests' module, and with it torch.
    cloudpickle.register_pickle_by_value(items[0].module)
"""


def upstream_tests():
    """From the sdist of the installed version, which is downloaded once."""
    release, cache = version("stable_baselines3"), ROOT / "build" / "sdists"
    name = f"stable_baselines3-{release}"
    if not (cache / f"{name}.tar.gz").exists():
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
        wanted = ["--no-binary=stable_baselines3", f"stable_baselines3=={release}"]
        subprocess.run([*pip, *wanted, "--dest", cache], check=True)
    with tarfile.open(cache / f"{name}.tar.gz") as sdist:
        return sdist.extractfile(f"{name}/tests/test_vec_envs.py").read()


@pytest.mark.timeout(400)
def test_sb3s_own_tests_pass(tmp_path):
    (tmp_path / "test_vec_envs.py").write_bytes(upstream_tests())
    (tmp_path / "conftest.py").write_text(CONFTEST)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "DISPLAY": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--junitxml=report.xml"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    skipped = {case.get("name").partition("[")[0] for case in cases if case.findall("skipped")}
    assert skipped <= {"test_render", "test_video_recorder"}  # they need a screen, and moviepy
    assert (
        sum("[VecEnv" in case.get("name") or "-VecEnv]" in case.get("name") for case in cases) > 9
    )
