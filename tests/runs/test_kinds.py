"""Configs, summaries and datasets for games, vector rewards, global states and scores."""

import numpy as np
import pytest
from gymnasium import spaces

import rollout
from rollout import Config
from rollout.cli.inspect import inspect
from rollout.cli.view import closing_summary, plain_line
from rollout.dataset import DatasetError, Writer
from rollout.runs import chunks
from rollout.runs.chunks import by_role
from tests import ROOT
from tests.support.games import Scramble
from tests.support.rollouts import SPACES, assert_same, numbered

GAME = "env.factory=tests.support.games:Scramble pool.global_state=true"


def configured(settings, folder):
    usual = f"pool.num_envs=3 pool.num_workers=0 collect.total_steps=200 output.path={folder}"
    return Config.load(ROOT / "examples" / "cartpole.toml", f"{usual} {settings}".split())


def first_player(env_id, agent):
    return "first" if agent == "p0" else "others"


@pytest.mark.parametrize(
    "settings",
    ["", "env.kwargs.parts=[2]", f"pool.roles={__name__}:first_player"],
)
def test_a_game_is_collected_resumed_and_inspected(tmp_path, capsys, settings):
    config = configured(f"{GAME} {settings}", tmp_path)
    first = rollout.run(config)
    more = configured(f"{GAME} {settings} collect.total_steps=400", tmp_path)
    second = rollout.run(more, resume=True)
    dataset = rollout.load(tmp_path)
    assert 400 <= len(dataset) == first.steps + second.steps < 420
    assert list(by_role(dataset.state_space).values()) == [Scramble.state_space] * max(
        len(dataset.roles), 1
    )
    results = [each for role in dataset.roles or [None] for each in dataset.results(role)]
    returns = np.concatenate([each.returns for each in results])
    assert first.episodes + second.episodes == len(returns)
    total = sum(run.mean_return * run.episodes for run in (first, second))
    assert total == pytest.approx(returns.sum())
    assert "mean return" in closing_summary(config, first).plain
    assert "return" in plain_line(config, first)
    inspect(tmp_path)
    assert f"global state {Scramble.state_space}" in " ".join(capsys.readouterr().out.split())


def test_a_seeded_game_ends_at_the_same_move_whatever_the_chunks(tmp_path, monkeypatch):
    rollout.run(configured(GAME, tmp_path / "one"))
    monkeypatch.setattr(chunks, "MOST_BYTES", 1)
    rollout.run(configured(GAME, tmp_path / "other"))
    one, other = (rollout.concat(rollout.load(tmp_path / name)) for name in ("one", "other"))
    for name in ("obs", "action", "reward", "t", "global_state", "episodes"):
        assert_same(getattr(one, name), getattr(other, name), name)


def test_args_name_a_game_of_openspiel(tmp_path):
    game = "env.factory=pyspiel:load_game"
    summary = rollout.run(configured(f"{game} env.args=['kuhn_poker']", tmp_path / "data"))
    assert summary.episodes > 100 and summary.mean_return == 0
    with pytest.raises(
        rollout.RolloutError, match="make the args and kwargs fit pyspiel:load_game"
    ):
        rollout.run(configured(f"{game} env.kwargs.name=kuhn_poker", tmp_path / "other"))
    with pytest.raises(rollout.ConfigError, match=r"env\.args needs env\.factory"):
        configured("env.args=[1]", tmp_path)


def test_a_summary_counts_games_and_their_true_scores(tmp_path, capsys):
    wrappers = (
        "{factory='gymnasium.wrappers:RecordEpisodeStatistics'},"
        "{factory='tests.data.test_scores:LifeLoss'},"
        "{factory='gymnasium.wrappers:ClipReward',kwargs={min_reward=-1,max_reward=1}}"
    )
    settings = (
        f"env.factory=tests.data.test_scores:Arcade env.wrappers=[{wrappers}] "
        "policy.factory=tests.support.named:constant policy.kwargs.action=2 collect.total_steps=90"
    )
    summary = rollout.run(configured(settings, tmp_path))
    assert (summary.episodes, summary.mean_return, summary.mean_length) == (6, 240, 12)
    inspect(tmp_path)
    assert "mean 240, min 240, max 240" in capsys.readouterr().out


def test_the_state_space_must_stay_the_same(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write(numbered(1), *SPACES, spaces.Discrete(2))
        with pytest.raises(DatasetError, match=r"different state_space\.n: expected 2, found 3"):
            writer.write(numbered(2), *SPACES, spaces.Discrete(3))
    assert rollout.load(tmp_path).state_space == spaces.Discrete(2)
