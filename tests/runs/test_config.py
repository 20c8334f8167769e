import os
import pickle
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollout
from rollout import Config, ConfigError
from tests import ROOT

EXAMPLES = ROOT / "examples"
CLEAN = """\
seed = 3  # café

[env]
id = "CartPole-v1"

[pool]
num_envs = 2

[collect]
total_steps = 100
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    path = tmp_path / "run.toml"
    path.write_text(CLEAN, "utf-8")
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "mes expériences" / "run [1].toml"
    path.parent.mkdir()
    path.write_text(CLEAN + '[output]\npath = "données/a b"\n', encoding, newline=newline)
    assert Config.load(path).as_dict() == {
        "seed": 3,
        "env": {"id": "CartPole-v1"},
        "pool": {"num_envs": 2},
        "collect": {"total_steps": 100},
        "output": {"path": "données/a b"},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "expected UTF-8 text"),
        (b"[env\n", "not valid TOML.*line 1"),
        ("\nseed =\xa03".encode(), r"line 2, column 7\) in 'seed =\\xa03'"),
        (b"", r"env is missing; add the table \[env\]"),
        (b'env = "CartPole-v1"', "expected env to be a table with keys from id, factory"),
        (b"[env]\n[collect]\nepisodes = 1", "env.id or env.factory, found neither"),
        (CLEAN.encode() + b"episodes = 1", "total_steps or collect.episodes, found both"),
        (CLEAN.encode() + b"seed = 1", "collect.seed; move it to the top"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(file, content, message):
    file.write_bytes(content)
    with pytest.raises(ConfigError, match=f"run.toml: .*{message}"):
        Config.load(file)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pool.num_env=4", r"unknown key pool.num_env; did you mean num_envs\?"),
        ("ouput.path=x", r"unknown key ouput; did you mean output\?"),
        ("num_envs=4", r"unknown key num_envs; move it under \[pool\]"),
        ("pool.xyz=4", "pool takes num_envs, num_workers"),
        ("folder=/", "unknown key folder"),
        ("pool.num_envs='4'", 'pool.num_envs to be a whole number.*"4"; write num_envs = 4'),
        ("pool.num_envs=0", "pool.num_envs to be a whole number, from 1"),
        ("pool.num_envs=2.5", "found 2.5"),
        ("pool.num_envs=true", "found true"),
        ("pool.ordered=yes", "pool.ordered to be true or false"),
        ("pool.on_failure=retry", '"raise" or "restart", found "retry"'),
        ("pool.step_timeout=nan", "pool.step_timeout to be seconds"),
        ("pool.autoreset=false", "needs pool.autoreset"),
        ("seed=-1", "seed to be a whole number, 0 or more"),
        ("env.factory=envs.py:make", '"module:name", with no .py'),
        ("env.wrappers=[{kwargs={}}]", "env.wrappers.0.factory is missing"),
        ("env.wrappers={factory='a:b'}", "env.wrappers to be a list of tables"),
        ("env.kwargs={size: 3}", "cannot set env.kwargs: expected a TOML value"),
        ("policy.kwargs.size=3", "policy.kwargs needs policy.factory"),
        ("cluster.address=auto", "cluster.actors is missing"),
        ("seed.low=1", "cannot set seed.low"),
        ("pool.num_envs", "such as pool.num_envs=128"),
    ],
)
def test_a_bad_key_is_named_with_its_fix(file, setting, message):
    with pytest.raises(ConfigError, match=message):
        Config.load(file, [setting])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(("3", 3), ("1e-3", 0.001), (".5", 0.5), ("true", True), ("False", False)),
        *(("None", None), ("rgb_array", "rgb_array"), ("'3'", "3"), ("a=b c", "a=b c")),
        *(("[1, 2]", [1, 2]), ("{a = 1}", {"a": 1}), ("", "")),
    ],
)
def test_a_setting_has_the_type_that_it_looks_like(file, text, value):
    found = Config.load(file, [f"env.kwargs.option={text}"]).env.kwargs["option"]
    assert found == value and type(found) is type(value)


def test_settings_replace_remove_and_reach_into_lists(file):
    wrappers = "env.wrappers=[{factory='a:b'}]", "env.wrappers.0.kwargs.size=2"
    config = Config.load(file, ["collect.episodes=1e3", "seed=None", *wrappers])
    assert (config.collect.episodes, config.collect.total_steps, config.seed) == (1000, None, None)
    assert config.env.wrappers[0].kwargs == {"size": 2}


@given(
    key=st.lists(
        st.sampled_from(
            ["env", "pool", "collect", "kwargs", "wrappers", "id", "episodes", "seed", "0"]
        )
    ),
    value=st.text("01.-e[]{}='\",a \n\\\0", max_size=6) | st.sampled_from(["None", "inf", "1j"]),
)
def test_any_setting_gives_a_config_or_a_config_error(key, value):
    try:
        config = Config.load(EXAMPLES / "cartpole.toml", [f"{'.'.join(key)}={value}"])
    except ConfigError as error:
        assert "cartpole.toml: " in str(error)
    else:
        assert pickle.loads(pickle.dumps(config)) == config


def test_output_paths_start_at_the_working_directory_or_at_home(file, monkeypatch):
    monkeypatch.chdir("/")
    assert Config.load(file, ["output.path=runs"]).output.folder == Path("/runs")
    assert Config.load(file, ["output.path=~/runs"]).output.folder == Path.home() / "runs"


def test_factories_beside_the_config_are_found_and_run_only_in_workers(file):
    (file.parent / "beside_config.py").write_text(
        "import os, gymnasium\n"
        "def make(name):\n"
        "    env = gymnasium.make(name)\n"
        "    env.unwrapped.built_in = os.getpid()\n"
        "    return env\n"
    )
    limit = "{factory='gymnasium.wrappers:TimeLimit', kwargs={max_episode_steps=2}}"
    settings = ["env.factory=beside_config:make", "env.kwargs.name=Acrobot-v1"]
    config = pickle.loads(pickle.dumps(Config.load(file, [*settings, f"env.wrappers=[{limit}]"])))
    with config.build_pool(first_env_id=10) as pool:
        data = config.build_collector(pool, config.build_policy(pool)).collect(steps=4)
        assert os.getpid() not in pool.get_attr("built_in")
    assert "beside_config" not in sys.modules
    assert data.env_id.tolist() == [10, 11] * 4
    assert data.episodes.lengths.tolist() == [2] * 4


def test_the_pool_gets_its_keywords(file):
    settings = "env.factory=tests.support.envs:Counter pool.probe=tests.support.named:count"
    with Config.load(
        file, [*settings.split(), "pool.num_workers=1", "pool.min_process_steps=2"]
    ).build_pool() as pool:
        assert (pool.num_workers, pool.min_process_steps) == (1, 2)
        assert pool.recv().probes == {0: 0, 1: 0}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("env.id=CartPol-v1", "env.id: .*Did you mean: `CartPole`"),
        ("env.id=Nowhere/Pong-v5", 'write id = "package:Nowhere/Pong-v5"'),
        ("env.id=nowhere:Pong-v5", "env.id: there is no module 'nowhere'"),
        ("env.kwargs.gravity=1", "env.kwargs: .*'gravity'"),
        ("env.factory=tests.support.envs:Countr", r"has no 'Countr'; did you mean Counter\?"),
        ("env.factory=tests.support.envs:np", "expected tests.support.envs:np to be a function"),
        (
            "env.factory=tests.support.envs:Counter env.kwargs.lenght=1",
            "'lenght'.*Counter.length=5",
        ),
    ],
)
def test_an_env_that_cannot_be_found_is_a_config_error(file, settings, message):
    with pytest.raises(rollout.EnvError) as caught:
        Config.load(file, [*settings.split(), "pool.num_workers=0"]).build_pool()
    with pytest.raises(ConfigError, match=message):
        raise caught.value.__cause__


def test_a_policy_factory_must_return_a_policy(file):
    config = Config.load(file, ["policy.factory=builtins:slice", "pool.num_workers=0"])
    with config.build_pool() as pool, pytest.raises(ConfigError, match="to return a function"):
        config.build_policy(pool)
