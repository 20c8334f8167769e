import subprocess
import sys

import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from PIL import Image

import rollout
from rollout import _tree as tree
from rollout.cli.export import export
from rollout.cli.inspect import inspect
from rollout.cli.plot import binned
from rollout.dataset import DatasetError
from tests.support.envs import Echo
from tests.support.rollouts import SPACES, assert_same, files_of, numbered, store


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder))
    return folder


def test_inspect_summarises_and_draws(tmp_path, capsys):
    store(tmp_path, [numbered(1, rows=2), numbered(2, rows=5)], {"seed": 7})
    store(tmp_path, [numbered(3, rows=2), numbered(4)[:1]], {"seed": 7}, resume=True)
    inspect(tmp_path, plot=tmp_path / "returns.png")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "transitions 10",
        'config {"seed": 7}',
        "observations Box(0, 255, (2,), uint8)",
        "episodes 3 (3 terminated, 0 truncated)",
        "return mean 6, min 2, max 10",
        "length mean 3, min 2, max 5",
        "Every file matches its checksum.",
    } <= set(lines)
    assert any(line.startswith("run 1") and line.endswith(" 3 transitions") for line in lines)
    with Image.open(tmp_path / "returns.png") as picture:
        assert (np.asarray(picture)[..., :3] == (31, 119, 180)).all(-1).sum() > 1000  # the curves


def test_the_plot_bins_episodes_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.cli.plot.BINS", 2)
    store(tmp_path, [numbered(n, rows=n) for n in (1, 2, 3, 4)])
    assert [part.tolist() for part in binned(rollout.load(tmp_path), None)] == [
        [1.5, 3.5],
        [[2.5, 1.5], [12.5, 3.5]],
        [[1, 1], [9, 3]],
        [[4, 2], [16, 4]],
    ]


def test_names_stay_plain_text(tmp_path, capsys):
    role = "_$\\bad{$ [red]\x1b[2J/.."
    store(tmp_path, [{role: numbered(1)}], both=[{role: space} for space in SPACES])
    inspect(tmp_path, plot=tmp_path / "plot.svg")
    shown = role.replace("\x1b", "\\x1b")
    assert f"{shown}: 3 transitions" in capsys.readouterr().out
    assert shown in (tmp_path / "plot.svg").read_text()


def test_inspect_names_every_damaged_file(tmp_path, capsys):
    store(tmp_path, [numbered(1)])
    (steps,), (tails,) = tmp_path.glob("steps/*"), tmp_path.glob("tails/*")
    steps.write_bytes(steps.read_bytes()[::-1])
    tails.unlink()
    with pytest.raises(DatasetError, match=f"{steps} is damaged.*\n{tails} is missing"):
        inspect(tmp_path)
    assert "mean 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("written", "name", "message"),
    [
        ([], "a.png", "nothing to plot"),
        ([numbered(1)], "dataset.json", "expected a picture's name"),
        ([numbered(1)], "absent/a.png", "cannot write"),
    ],
)
def test_a_plot_that_cannot_be_made(tmp_path, written, name, message):
    store(tmp_path, written)
    with pytest.raises(DatasetError, match=message):
        inspect(tmp_path, plot=tmp_path / name)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    store(tmp_path, [numbered(1)])
    monkeypatch.delitem(sys.modules, "rollout.dataset.minari", raising=False)
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(DatasetError, match=r"shm-rollout\[minari\]"):
        export(tmp_path, minari="a-v0")


def test_minari_opens_an_export_with_every_value_equal(tmp_path, capsys):
    image = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    rest = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([3, 4]), spaces.Discrete(5)])
    space = spaces.Dict(image=image, rest=rest, text=spaces.Text(4, min_length=0, charset="aé"))
    space.seed(0)

    def policy(batch):
        return rollout.Act([space.sample() for _ in batch.env_id], {"v": batch.step})

    with rollout.Pool(lambda: TimeLimit(Echo(space), 5), 2, num_workers=0, seed=0) as pool:
        collector = rollout.Collector(pool, policy)
        written = [collector.collect(steps=4) for _ in range(3)]
    store(tmp_path, written, both=(space, space))
    export(tmp_path, minari="tests/echo-v0")
    said = capsys.readouterr().out
    assert all(part in said for part in ("4 episodes (20 steps)", "out 4 steps", "extras['v']"))
    exported, everything = minari.load_dataset("tests/echo-v0"), rollout.concat(written)
    assert (exported.total_episodes, exported.total_steps) == (4, 20)
    assert exported.observation_space == exported.action_space == space
    assert list(minari.list_local_datasets()) == ["tests/echo-v0"]
    for episode, life in zip(exported, everything.episodes.life, strict=True):
        truth = everything[everything.life == life]
        observations = tree.join([tree.take(truth.obs, [0]), truth.next_obs])
        for found, expected in [
            (episode.observations, observations),
            (episode.actions, truth.action),
        ]:
            assert_same(found, expected | {"text": expected["text"].tolist()})
        found = episode.rewards, episode.terminations, episode.truncations
        assert_same(found, (truth.reward, truth.terminated, truth.truncated))


def test_from_a_config_to_minari_on_the_command_line(tmp_path):
    config = 'env.id = "CartPole-v1"\npool.num_envs = 2\ncollect.total_steps = 400\n'
    (tmp_path / "run.toml").write_text(config + 'output.path = "data"')
    for command in ("collect run.toml", "inspect data --plot a.pdf", "export data --minari a-v0"):
        subprocess.run(
            [sys.executable, "-m", "rollout", *command.split()], cwd=tmp_path, check=True
        )
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    exported = minari.load_dataset("a-v0")
    returns = [part.returns for part in rollout.load(tmp_path / "data").results()]
    assert sorted(episode.rewards.sum() for episode in exported) == sorted(np.concatenate(returns))
    assert exported.recover_environment().spec.id == "CartPole-v1"


def test_minigrid_exports_without_jax_and_its_episodes_print(tmp_path):
    config = 'env.id = "minigrid:MiniGrid-Fetch-5x5-N2-v0"\npool.num_envs = 2\nseed = 0\n'
    (tmp_path / "run.toml").write_text(config + 'collect.total_steps = 400\noutput.path = "data"')
    program = "import sys; sys.modules['jax'] = None; import rollout.__main__"
    for command in ("collect run.toml", "inspect data", "export data --minari a-v0"):
        subprocess.run([sys.executable, "-c", program, *command.split()], cwd=tmp_path, check=True)
    exported, lives = minari.load_dataset("a-v0"), list(rollout.load(tmp_path / "data").episodes())
    metadata = exported.storage.get_episode_metadata(range(len(lives)))
    assert len({life.obs["mission"][0] for life in lives}) > 1
    for episode, stats, life in zip(exported, metadata, lives, strict=True):
        assert f"total_steps={len(life)}" in repr(episode)
        assert episode.observations["mission"][1:] == life.next_obs["mission"].tolist()
        assert episode.observations["mission"][0] in exported.observation_space["mission"]
        for name in ("sum", "mean", "std", "min", "max"):
            assert stats[f"rewards_{name}"] == getattr(life.reward, name)()


TEXTS = tree.objects(["a", "\0", "b"])


@pytest.mark.parametrize(
    ("written", "action_space", "message"),
    [
        ([], SPACES[1], "is empty"),
        ([numbered(1)[:2]], SPACES[1], "whole episodes"),
        ([numbered(1), numbered(2, agent=np.ones(3, int))], SPACES[1], "one agent per env"),
        ([numbered(1, reward=tree.objects([{}] * 3))], SPACES[1], "rewards that are numbers"),
        ([numbered(1, action=TEXTS)], spaces.Text(1), "without NUL"),
        ([numbered(1)], spaces.Dict(a=spaces.Sequence(SPACES[1])), r"action\['a'\].*Sequence"),
        ([numbered(1)], spaces.Graph(SPACES[1], None), "found Graph"),
        ([numbered(1)], spaces.OneOf(SPACES), "found OneOf"),
        ([numbered(1)], spaces.Space(), "found gymnasium.spaces.space.Space"),
        ([numbered(1)], spaces.Tuple([]), "none empty"),
        ([numbered(1)], spaces.Dict({"a/b": SPACES[1]}), "the key 'a/b'"),
    ],
)
def test_what_minari_cannot_hold_is_refused(tmp_path, home, written, action_space, message):
    store(tmp_path, written, both=(SPACES[0], action_space))
    with pytest.raises(DatasetError, match=message):
        export(tmp_path, minari="space/a-v0")
    assert not list(home.iterdir())


def test_roles_bad_ids_and_taken_ids_are_refused(tmp_path, home):
    store(tmp_path / "roles", [{"a": numbered(1)}], both=[{"a": space} for space in SPACES])
    store(tmp_path / "plain", [numbered(1)])
    export(tmp_path / "plain", minari="a-v0")
    before = files_of(home)
    for folder, name, message in [
        ("roles", "b-v0", "found the roles"),
        ("plain", "a-v0", "already exists"),
        ("plain", "a", "expected a Minari id"),
        ("plain", "../a-v0", "expected a Minari id"),
    ]:
        with pytest.raises(DatasetError, match=message):
            export(tmp_path / folder, minari=name)
    assert files_of(home) == before
