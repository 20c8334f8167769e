"""A kept call that a resumed script makes by itself does not run twice."""

import pickle
import subprocess
import sys

import pytest

SCRIPT = """
import pickle, sys
import rollout, rollout.actors
from tests.formats.envs import Stairs
from tests.support.envs import zeros

class Lesson:
    def __init__(self, by):
        self.by = by

    def __call__(self, env):
        env.promote(self.by)

def promoting(by):
    return lambda env: env.promote(by)

if sys.argv[1] == "actors":
    envs = collector = rollout.actors.Collector(Stairs, zeros, num_envs=1, num_workers=0)
else:
    envs = rollout.Pool(Stairs, 1, num_workers=0)
    collector = rollout.Collector(envs, zeros)
with envs:
    envs.apply(lambda env: env.promote(1), keep=True)
    envs.apply(Lesson(10), keep=True)
    if state := sys.stdin.buffer.read():
        envs.apply(promoting(1000), keep=True)  # the same code as the saved call, but another call
        collector.load_state_dict(pickle.loads(state))
    else:
        envs.apply(promoting(100), keep=True)
    sys.stdout.buffer.write(pickle.dumps((envs.get_attr("level"), collector.state_dict())))
"""


@pytest.mark.parametrize("kind", ["pool", "actors"])
def test_a_script_that_was_moved_and_edited_still_makes_the_same_calls(
    kind, tmp_path, pytestconfig
):
    def run(name, preface, state):
        root = f"import sys; sys.path.insert(0, {str(pytestconfig.rootpath)!r})"
        (tmp_path / name).write_text(preface + root + SCRIPT)
        command = [sys.executable, tmp_path / name, kind]
        return pickle.loads(subprocess.check_output(command, input=state))

    levels, state = run("first.py", "", b"")
    assert levels == [111]
    levels, _ = run("second.py", "# a new line\n", pickle.dumps(state))
    assert levels == [1111]
