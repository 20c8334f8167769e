import signal
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import rollout
from rollout import Config
from rollout._protocol.seeds import Seeds
from rollout.dataset import DatasetError
from rollout.runs import chunks, output, runner
from rollout.runs.bottleneck import Load, bottleneck
from rollout.runs.chunks import by_role
from tests import ROOT
from tests.support.rollouts import SPACES, numbered

EXAMPLES = ROOT / "examples"
HUNT = "env.factory=tests.support.named:Hunt pool.roles=tests.support.named:species"
COLUMNS = ("obs", "action", "reward", "terminated", "truncated", "env_id", "agent", "life", "step")


def configured(settings="", folder=None):
    usual = ["pool.num_envs=5", "pool.num_workers=2", "collect.total_steps=1001"]
    path = [f"output.path={folder}"] if folder else []
    return Config.load(EXAMPLES / "cartpole.toml", [*usual, *settings.split(), *path])


def stored(path):
    return rollout.concat(rollout.load(path))


def test_a_run_equals_a_serial_loop_over_its_actions(tmp_path):
    summary = rollout.run(configured(folder=tmp_path))
    data, returns = stored(tmp_path), []
    assert np.bincount(data.env_id).tolist() == [201] * 5
    for env_id in range(5):
        env, own, total = gym.make("CartPole-v1"), data[data.env_id == env_id], 0
        obs, _ = env.reset(seed=Seeds(0, range(5)).for_env(env_id))
        for row, action in enumerate(own.action):
            np.testing.assert_array_equal(own.obs[row], obs)
            obs, reward, terminated, truncated, _ = env.step(action)
            total += reward
            if terminated or truncated:
                returns.append(total)
                (obs, _), total = env.reset(), 0
    assert (summary.status, summary.steps, summary.episodes) == ("finished", 1005, len(returns))
    assert summary.mean_return == summary.mean_length == np.mean(returns)


@pytest.mark.parametrize("env", ["env.id=Pendulum-v1", HUNT, f"{HUNT} collect.record=['hare']"])
def test_neither_workers_nor_chunks_change_a_seeded_run(tmp_path, monkeypatch, env):
    settings = f"{env} collect.total_steps=2003"
    one = rollout.run(configured(settings, tmp_path / "one"))
    monkeypatch.setattr(chunks, "MOST_BYTES", 9000)
    monkeypatch.setattr(output, "_SMALL_BYTES", 0)
    other = rollout.run(configured(f"{settings} pool.num_workers=3", tmp_path / "other"))
    assert 2003 <= one.steps == other.steps < 2003 + 5 * 4
    assert one.mean_return == other.mean_return
    assert len(list(rollout.load(tmp_path / "other"))) > len(list(rollout.load(tmp_path / "one")))
    ones, others = by_role(stored(tmp_path / "one")), by_role(stored(tmp_path / "other"))
    assert set(ones) == set(others) == (set(one.mean_return_by_role) or {None})
    for role in ones:
        for name in COLUMNS:
            np.testing.assert_array_equal(getattr(ones[role], name), getattr(others[role], name))


def test_a_seeded_run_of_a_stochastic_policy_repeats(tmp_path, monkeypatch):
    settings = (
        "env.factory=tests.support.envs:Noisy policy.factory=tests.support.named:global_draws"
    )
    rollout.run(configured(settings, tmp_path / "one"))
    monkeypatch.setattr(runner, "REFRESH_SECONDS", 0.001)
    rollout.run(configured(settings, tmp_path / "other"))
    one, other = stored(tmp_path / "one"), stored(tmp_path / "other")
    np.testing.assert_array_equal(one.action, other.action)
    np.testing.assert_array_equal(one.extras["size"], other.extras["size"])


def test_an_unseeded_run_reports_the_seed_that_repeats_it():
    pendulum = "env.id=Pendulum-v1 pool.num_workers=0"
    one, other = (rollout.run(configured(f"{pendulum} seed=None")) for _ in range(2))
    again = rollout.run(configured(f"{pendulum} seed={one.seed}"))
    assert again.mean_return == one.mean_return != other.mean_return


def test_chunks_of_images_are_bounded_but_store_few_observations_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "AIM_BYTES", 1 << 20)  # less than one step
    monkeypatch.setattr(chunks, "MOST_BYTES", 16 << 20)
    monkeypatch.setattr(runner, "REFRESH_SECONDS", 60)
    rollout.run(
        configured("env.factory=tests.support.named:Screen collect.total_steps=400", tmp_path)
    )
    written = list(rollout.load(tmp_path))
    assert max(data.obs.nbytes for data in written) <= chunks.MOST_BYTES
    assert sum(len(data.tails) for data in written) < 400 / 8


def test_small_chunks_share_a_write_unless_their_extras_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_HOLD_SECONDS", 60)
    written = [numbered(n, extras={key: np.ones(3)}) for n, key in enumerate("aaabb")]
    with output.Output(configured(folder=tmp_path), resume=False) as dataset:
        for data in written:
            dataset.add(data, *SPACES)
    found = [(list(data.extras), data.life.tolist()) for data in rollout.load(tmp_path)]
    assert found == [(["a"], [0, 0, 0, 1, 1, 1, 2, 2, 2]), (["b"], [3, 3, 3, 4, 4, 4])]


def test_resuming_goes_on_to_the_total_with_fresh_episodes(tmp_path):
    rollout.run(configured(folder=tmp_path))
    longer = configured("collect.total_steps=2000", tmp_path)
    with pytest.raises(DatasetError, match="--resume"):
        rollout.run(longer)
    with pytest.raises(DatasetError, match=r"env\.id"):
        rollout.run(configured("env.id=Acrobot-v1", tmp_path), resume=True)
    summaries = [rollout.run(longer, resume=True) for _ in range(2)]
    assert [(s.earlier_steps, s.steps) for s in summaries] == [(1005, 995), (2000, 0)]
    data = stored(tmp_path)
    assert len(np.unique(data.obs, axis=0)) == len(data) == 2000
    assert len(np.unique(data.life)) == (data.step == 0).sum()


def test_evaluation_counts_whole_episodes():
    settings = "env.factory=tests.support.envs:Counter env.kwargs.length=7 collect.episodes=12"
    summary = rollout.run(configured(settings))
    assert (summary.episodes, summary.steps, summary.mean_return) == (12, 84, 7)


@pytest.mark.parametrize("goal", ["collect.total_steps=300", "collect.episodes=60"])
def test_watch_sees_the_run_advance(goal):
    seen = []
    settings = f"env.factory=tests.support.envs:Counter env.kwargs.delay=0.01 {goal}"
    summary = rollout.run(configured(settings), watch=seen.append)
    *running, last = seen
    assert last == summary and {each.status for each in running} == {"running"}
    assert any(0 < each.steps < 300 for each in running)
    assert summary.load.workers_busy > 0.5 > summary.load.policy_busy
    assert summary.bottleneck.startswith("the envs")


def test_a_slow_policy_is_named_as_the_bottleneck():
    policy = "policy.factory=tests.support.named:constant policy.kwargs.delay=0.02"
    assert rollout.run(configured(f"{policy} collect.total_steps=150")).bottleneck.startswith(
        "the policy"
    )


@pytest.mark.parametrize(
    ("load", "settings", "envs", "workers", "advice"),
    [
        (Load(writer_busy=0.5), "", 8, 4, "output.path"),
        (Load(policy_busy=0.9), "", 8, 4, "raise pool.num_envs"),
        (Load(policy_busy=0.9), "pool.min_process_steps=1", 8, 4, "raise or remove pool.min"),
        (Load(workers_busy=0.9, workers_cpu=0.9), "", 8, 2, "raise pool.num_workers to 4"),
        (Load(workers_busy=0.9), "", 4, 4, "wait: raise pool.num_envs and pool.num_workers"),
        (Load(workers_busy=0.9, workers_cpu=0.9), "", 8, 4, "raise cluster.actors"),
        (Load(workers_busy=0.6, busiest_worker=1), "", 5, 4, "a multiple of 4"),
        (Load(8, 0.9, 1, 0.1, other_programs=0.8, cpu_queue=0.8), "", 8, 4, "a busy machine"),
        (Load(policy_busy=0.9, other_programs=0.5, cpu_queue=0.5), "", 8, 4, "hold 50% of its"),
        (Load(8, 0.9, 1, 0.9, other_programs=0.5), "", 8, 2, "a busy machine"),
        (Load(8, 0.9, 1, 0.9, other_programs=0.25), "", 8, 2, "raise pool.num_workers to 3"),
        (Load(8, 1, 1, 0.02, other_programs=0.9, cpu_queue=0.3), "", 8, 4, "mostly wait"),
        (Load(8, 0.9, 1, 0.2, cpu_queue=0.7), "", 16, 16, "on all 4 CPUs"),
        (Load(), "pool.min_process_steps=8", 8, 4, "lower or remove pool.min"),
    ],
)
def test_the_bottleneck_names_a_setting(load, settings, envs, workers, advice):
    config = configured(f"cluster.actors=2 cluster.cpus_per_actor=4 {settings}")
    assert advice in bottleneck(load, config, 2 * envs, 2 * workers)


def test_a_policys_error_is_raised_once_the_rows_are_stored(tmp_path):
    env = f"env.factory=tests.support.named:Logged env.kwargs.log={tmp_path}/log"
    policy = "policy.factory=tests.support.named:breaking policy.kwargs.after=40"
    with pytest.raises(ZeroDivisionError):
        rollout.run(configured(f"{env} {policy}", tmp_path / "data"))
    assert len(rollout.load(tmp_path / "data")) == (tmp_path / "log").stat().st_size > 40


def test_a_run_in_a_thread_ends_though_an_env_hangs_when_its_policy_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "FLUSH_SECONDS", 0.2)
    env = f"env.factory=tests.support.named:Logged env.kwargs={{log='{tmp_path}/log',at=4}}"
    policy = "policy.factory=tests.support.named:breaking_at policy.kwargs.step=3 pool.ordered=true"
    config = configured(f"{env} {policy} pool.num_envs=2", tmp_path / "data")
    with ThreadPoolExecutor(1) as threads, pytest.raises(ZeroDivisionError):
        threads.submit(rollout.run, config).result()
    assert (tmp_path / "log.trouble").exists()
    assert len(rollout.load(tmp_path / "data")) == (tmp_path / "log").stat().st_size == 6


def test_restarts_are_counted_and_made_up_for(tmp_path):
    kwargs = f"{{log='{tmp_path}/log',trouble='die',at=150}}"
    env = f"env.factory=tests.support.named:Logged env.kwargs={kwargs}"
    with pytest.warns(rollout.RestartWarning):
        summary = rollout.run(configured(f"{env} pool.on_failure=restart", tmp_path / "data"))
    assert summary.restarts == 2
    assert len(rollout.load(tmp_path / "data")) == summary.steps >= 1001


def test_a_run_leaves_signal_handlers_alone_and_works_in_a_thread():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    config = configured("pool.num_workers=0")
    with ThreadPoolExecutor(1) as threads:
        in_thread = threads.submit(rollout.run, config).result()
    assert rollout.run(config).mean_return == in_thread.mean_return
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
