"""`policy.onnx`."""

import onnx
import pytest

import rollout
from rollout import ConfigError
from tests.runs.test_runner import HUNT, configured, stored
from tests.support.helpers import output_of


def write_argmax(path, width=4):
    """The action is the larger of the observation's first two numbers."""
    graph = f"""<ir_version: 8, opset_import: ["" : 17]>
        agent (float[N, {width}] obs) => (int64[N] action) <int64[2] first = {{0, 1}}> {{
            two = Gather<axis = 1>(obs, first)
            action = ArgMax<axis = 1, keepdims = 0>(two)
        }}"""
    onnx.save(onnx.parser.parse_model(graph), path)
    return path


@pytest.mark.parametrize("actors", ["", "cluster.actors=2"])
def test_a_file_acts_with_no_torch(tmp_path, actors):
    write_argmax(tmp_path / "agent.onnx")
    source = """
        import sys, rollout
        rollout.run(rollout.Config.load(sys.argv[1], sys.argv[2:]))
        print("torch" in sys.modules)
    """
    (tmp_path / "run.toml").write_text(
        'env.id = "CartPole-v1"\ncollect.total_steps = 50\noutput.path = "data"\n'
        'policy.factory = "replaced:by_the_setting"'
    )
    settings = ["policy.onnx=agent.onnx", *actors.split()]
    assert output_of(source, "run.toml", *settings, cwd=tmp_path) == "False\n"
    data = stored(tmp_path / "data")
    assert data.action.tolist() == data.obs[:, :2].argmax(1).tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("policy.onnx={folder}/narrow.onnx", r"policy.onnx: .*\(4,\)"),
        ("policy.onnx={folder}/none.onnx", "policy.onnx: .*No such file"),
        ("policy.onnx=1", "a path, or a table"),
        ('policy={{onnx="a",factory="a:b"}}', "policy.factory or policy.onnx, found both"),
        (f"policy.onnx=a {HUNT}", "table of paths by role"),
        (f"policy.onnx.fox=a {HUNT}", "no file for the role 'hare'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_at_the_start(tmp_path, settings, message):
    write_argmax(tmp_path / "narrow.onnx", 3)
    with pytest.raises(ConfigError, match=message):
        rollout.run(configured(settings.format(folder=tmp_path) + " pool.num_workers=0"))
