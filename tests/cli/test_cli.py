import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

import rollout
from rollout.runs.tables import tomllib
from rollout.runs.tuning import Trial, best
from tests import ROOT

CARTPOLE = ROOT / "examples" / "cartpole.toml"
SMALL = "pool.num_envs=4 pool.num_workers=2 collect.total_steps=400"


@contextmanager
def started(*words, settings="", **keywords):
    sets = [part for setting in settings.split() for part in ("--set", setting)]
    usual = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT, "text": True}
    command = [sys.executable, "-m", "rollout", *map(str, words), *sets]
    with subprocess.Popen(command, start_new_session=True, **usual | keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def ended(process):
    out, err = process.communicate(timeout=60)
    return process.returncode, out, err


def cli(*words, **keywords):
    with started(*words, **keywords) as process:
        return ended(process)


def logged(folder, **kwargs):
    options = " ".join(f"env.kwargs.{key}={value}" for key, value in kwargs.items())
    return (
        f"{SMALL} collect.total_steps=1e9 output.path={folder}/data "
        f"env.factory=tests.support.named:Logged env.kwargs.log={folder}/log {options}"
    )


def steps_taken(folder):
    return (folder / "log").stat().st_size if (folder / "log").exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("example", ["cartpole", "cheetah"])
def test_the_examples_run(example):
    status, out, _ = cli("collect", f"examples/{example}.toml", settings=SMALL)
    assert status == 0 and out.startswith("Finished: ") and "400 in" in out


@pytest.mark.parametrize(
    ("settings", "is_random", "dataset"),
    [
        ("", True, "none; to keep the steps, add --set output.path=FOLDER"),
        ("output.path=kept", True, "/kept (400 steps)"),
        ("collect.episodes=4", True, "none, since an evaluation stores nothing"),
        ("policy.factory=left:make", False, "none; to keep"),
    ],
)
def test_the_summary_says_whether_actions_were_random_and_where_they_went(
    tmp_path, settings, is_random, dataset
):
    (tmp_path / "run.toml").write_text(CARTPOLE.read_text())
    (tmp_path / "left.py").write_text("def make(*_): return lambda batch: 0 * batch.env_id")
    settings = f"{SMALL} {settings}".replace("kept", str(tmp_path / "kept"))
    status, out, _ = cli("collect", tmp_path / "run.toml", settings=settings)
    rows = {line[:12].strip(): line[12:] for line in out.splitlines()}
    assert status == 0 and dataset in rows["dataset"]
    assert rows.get("policy", "").startswith("random") == is_random


def test_an_atari_id_names_its_package():
    assert cli("collect", CARTPOLE, settings=f"{SMALL} env.id=ale_py:ALE/Pong-v5")[0] == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_under_json_nothing_else_is_on_stdout(workers):
    settings = f"{SMALL} env.factory=tests.support.named:Chatty pool.num_workers={workers}"
    status, out, err = cli("collect", CARTPOLE, "--json", settings=settings)
    summary = json.loads(out)
    assert (status, summary["steps"], summary["episodes"], summary["mean_return"]) == (
        0,
        400,
        80,
        5,
    )
    assert summary["steps_per_second"] == pytest.approx(400 / summary["seconds"])
    assert "chatter from C" in err and "chatter from Python" in err


def test_odd_paths_work_and_are_printed_as_they_are(tmp_path):
    folder = tmp_path / "mes expériences"
    folder.mkdir()
    (folder / "mine.py").write_text(
        "from tests.support.envs import Counter\nfrom tests.support.named import *\n"
    )
    (folder / "a b.toml").write_text(
        '[env]\nfactory = "mine:Counter"\n[policy]\nfactory = "mine:constant"\n'
        '[pool]\nnum_envs = 2\n[collect]\ntotal_steps = 10\n[output]\npath = "[red]é :smile:"\n',
        "utf-8-sig",
        newline="\r\n",
    )
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    status, out, _ = cli("collect", folder / "a b.toml", cwd=tmp_path, env=variables)
    assert status == 0 and f"{tmp_path}/[red]é :smile: (10 steps)" in out
    assert cli("inspect", tmp_path / "[red]é :smile:")[0] == 0


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        (["collect", "missing.toml"], "", "missing.toml: No such file"),
        (["collect", CARTPOLE, "--jsno"], "", "--jsno"),
        (["collect", CARTPOLE, "--resume"], "", "output.path"),
        (["collect", CARTPOLE], "pool.num_env=1", "did you mean num_envs?"),
        (["collect", CARTPOLE], "env.id=ALE/Pong-v5", 'write id = "ale_py:ALE/Pong-v5"'),
        (["collect", CARTPOLE], "policy.factory=nowhere:load", "no module 'nowhere'"),
        (["collect", CARTPOLE], "collect.info_keys=['lives']", "collect.info_keys"),
        (["tune", CARTPOLE, "--seconds=0"], "", "--seconds"),
    ],
)
def test_a_users_mistake_gets_a_message_and_status_2(words, settings, message):
    status, _, err = cli(*words, settings=settings)
    assert status == 2 and message in err and "Traceback" not in err


ODD = "a\x1b[2J\x9b\r\u202eb"
UNRULY = f"""
import warnings
from mpe2 import simple_adversary_v3
match = simple_adversary_v3.parallel_env
def roles(_, agent): return {ODD!r} + agent
def failing(*_):
    warnings.warn({ODD!r})
    raise BrokenPipeError({ODD!r})
"""


@pytest.mark.parametrize(
    ("words", "status", "times"),
    [
        (["--set", f"env.id={ODD}"], 2, 1),
        (["--set", f"pool.{ODD}=1"], 2, 1),
        ([f"--{ODD}"], 2, 1),
        (["--set", "env.factory=unruly:failing"], 1, 1),
        (["--set", "policy.factory=unruly:failing"], 1, 2),
        (["--set", "env.factory=unruly:match", "--set", "pool.roles=unruly:roles"], 0, 2),
    ],
)
def test_control_characters_are_spelt_out(tmp_path, words, status, times):
    (tmp_path / "unruly.py").write_text(UNRULY)
    (tmp_path / "run.toml").write_text(CARTPOLE.read_text())
    words = ["collect", "run.toml", "--set", f"output.path={ODD}\n\udcff", *words]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    settings = f"{SMALL} pool.num_workers=0"
    found, out, err = cli(*words, settings=settings, cwd=tmp_path, env=variables, text=False)
    said = (out + err).decode()
    assert found == status and said.replace("\n", "").isprintable(), said
    assert said.count(ascii(ODD)[1:-1]) >= times


def test_json_is_printable_whatever_the_path(tmp_path):
    path = f"{tmp_path}/{ODD}\x7f\udcff"
    _, out, _ = cli("collect", CARTPOLE, "--json", "--set", f"output.path={path}", settings=SMALL)
    assert out.strip().isprintable() and json.loads(out)["output"] == path


def test_output_that_nobody_reads_is_no_error(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    settings = f"{SMALL} output.path={tmp_path}/data"
    with open(writer, "wb") as unread:
        for words, keywords in [
            (["collect", CARTPOLE], {"settings": settings}),
            (["collect", CARTPOLE, "--json"], {"settings": SLOW, "stderr": unread}),
            (["tune", CARTPOLE, "--seconds=0.01"], {"settings": SMALL, "stderr": unread}),
            (["inspect", tmp_path / "data", "--plot", tmp_path / "a.svg"], {}),
            (["--help"], {}),
            (["--version"], {}),
        ]:
            status, _, err = cli(*words, stdout=unread, **keywords)
            assert status == 0 and "Error" not in (err or "")
        assert (tmp_path / "a.svg").exists()
        broken = logged(tmp_path / "broken", trouble="raise", at=5)
        status, _, err = cli("collect", CARTPOLE, settings=broken, stdout=unread)
    assert status == 1 and "simulator broke" in err and "BrokenPipe" not in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stores_every_step_taken_and_the_run_resumes(tmp_path, number):
    settings = logged(tmp_path, delay=0.001)
    with started("collect", CARTPOLE, "--json", settings=settings) as process:
        wait_until(lambda: steps_taken(tmp_path) > 700)
        os.killpg(process.pid, number)
        status, out, err = ended(process)
    summary, taken = json.loads(out), steps_taken(tmp_path)
    assert (status, summary["status"]) == (128 + number, "interrupted") and "Traceback" not in err
    assert len(rollout.load(tmp_path / "data")) == summary["steps"] == taken

    more = f"{settings} collect.total_steps={taken + 40}"
    status, _, err = cli("collect", CARTPOLE, settings=more)
    assert status == 1 and "--resume" in err and "Traceback" not in err
    assert cli("collect", CARTPOLE, "--resume", settings=more)[0] == 0
    assert len(rollout.load(tmp_path / "data")) == steps_taken(tmp_path) == taken + 40


@pytest.mark.parametrize("trouble", ["raise", "die", "hang"])
def test_trouble_in_an_env_loses_only_the_step_under_way(tmp_path, trouble):
    settings = f"{logged(tmp_path, trouble=trouble, at=300)} pool.num_envs=2"
    with started("collect", CARTPOLE, "--json", settings=settings) as process:
        if trouble == "hang":
            wait_until(lambda: steps_taken(tmp_path) == 2 * 299 or process.poll() is not None)
            process.terminate()
        status, out, err = ended(process)
    expected = {"raise": (1, "simulator broke"), "die": (1, "SIGKILL"), "hang": (143, "")}[trouble]
    assert status == expected[0] and expected[1] in err
    rows = len(rollout.load(tmp_path / "data"))
    # The healthy env may have finished a step that a failed pool no longer delivers.
    assert json.loads(out)["steps"] == rows >= steps_taken(tmp_path) - 2


def test_an_interrupted_evaluation_reports_its_episodes_so_far(tmp_path):
    settings = f"{logged(tmp_path, delay=0.001)} output=None collect.episodes=1e6"
    with started("collect", CARTPOLE, "--json", settings=settings) as process:
        wait_until(lambda: steps_taken(tmp_path) > 200)
        process.send_signal(signal.SIGINT)
        status, out, _ = ended(process)
    assert status == 130 and json.loads(out)["episodes"] >= 30


SLOW = f"{SMALL} env.factory=tests.support.envs:Counter env.kwargs.delay=0.01"


def test_a_log_gets_plain_lines():
    _, out, err = cli("collect", CARTPOLE, settings=SLOW)
    assert "of 400 steps" in err and "bottleneck: the envs" in err and "\x1b" not in err + out


def test_a_terminal_gets_a_panel():
    ours, theirs = pty.openpty()
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with started("collect", CARTPOLE, "--json", settings=SLOW, stderr=theirs, env=variables) as run:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", 0) as terminal, suppress(OSError):  # its end is an error
            while more := terminal.read(4096):
                screen += more
        assert json.loads(ended(run)[1])["steps"] == 400
    for words in ("4 envs on 2 workers", "of 400 steps", "steps/s", "0 restarts", "the envs"):
        assert words.encode() in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")  # the cursor is back


def test_tune_prints_a_table_to_paste_and_stores_nothing(tmp_path):
    settings = f"{SLOW} pool.step_timeout=9.5 output.path={tmp_path}/data"
    status, out, err = cli("tune", CARTPOLE, "--seconds=10", settings=settings)
    pool = tomllib.loads(out)["pool"]
    assert status == 0 and "auto" in err and not (tmp_path / "data").exists()
    assert (pool["num_envs"], pool["num_workers"], pool["step_timeout"]) == (4, 4, 9.5)
    rollout.Config.from_dict({"env": {"id": "Any"}, "collect": {"episodes": 1}, "pool": pool})


def test_tune_makes_one_trial_however_short_its_budget():
    _, out, _ = cli("tune", CARTPOLE, "--seconds=0.01", "--json", settings=SMALL)
    assert len(json.loads(out)["trials"]) == 1


def test_a_setting_must_win_by_more_than_noise():
    plain = Trial(8, 2, None, 100)
    assert best([plain, Trial(8, 4, None, 103), Trial(8, 2, 1, 104)]) == plain
    assert best([plain, Trial(8, 2, 1, 110)]).min_process_steps == 1


def test_the_summary_says_why_a_monitor_has_left_it_without_episodes(tmp_path):
    (tmp_path / "run.toml").write_text("""
        env.id = "Pendulum-v1"
        env.wrappers = [
            {factory = "gymnasium.wrappers:RecordEpisodeStatistics"},
            {factory = "gymnasium.wrappers:TimeLimit", kwargs = {max_episode_steps = 5}},
        ]
        pool.num_workers = 0
        collect.episodes = 2
    """)
    status, out, _ = cli("collect", tmp_path / "run.toml")
    assert status == 0
    assert "2 ended, but the env's monitor has seen no game end" in out
