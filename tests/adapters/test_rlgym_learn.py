import os
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import rlgym_learn
from rlgym_learn import EnvAction, EnvCloseReason
from rlgym_learn.api import AgentController
from rlgym_learn.pyany_serde import InitStrategy, NumpySerdeConfig
from rlgym_learn.pyany_serde import PyAnySerdeType as Serde
from rlgym_learn.rocket_league import GameStatePythonSerde

import rollout
from rollout.adapters.rlgym_learn import EnvProcessInterface, LearningCoordinator
from tests.support.agents import Relay, digest
from tests.support.rocket import match


@pytest.fixture(autouse=True)
def no_terminal_or_litter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open(os.devnull) as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        yield


def serde_types(**changes):
    space = Serde.TUPLE([Serde.STRING(), Serde.INT()])
    kinds = {
        "agent_id": Serde.STRING(),
        "obs": Serde.NUMPY(np.float64),
        "action": Serde.NUMPY(np.int64),
        "reward": Serde.FLOAT(),
        "obs_space": space,
        "action_space": space,
    }
    return rlgym_learn.SerdeTypesModel(
        **{f"{name}_serde_type": kind for name, kind in (kinds | changes).items()}
    )


def config(serdes, controller=None, limit=10**9, **process):
    return rlgym_learn.LearningCoordinatorConfigModel(
        base_config=rlgym_learn.BaseConfigModel(serde_types=serdes, timestep_limit=limit),
        process_config=rlgym_learn.ProcessConfigModel(n_proc=2, **process),
        agent_controller_config=controller,
    )


class Script(AgentController):
    """Gives each env the same 40 commands, and writes down all that it is told about it."""

    config_model = None

    def __init__(self, setter=None):
        self.setter = setter
        self.to_add = 1
        self.logs = defaultdict(list)
        self.turns = Counter()
        self.saved = {}
        self.numbers = {None: None}  # for timestep ids, which differ from run to run
        self.last_ids = {}

    def note(self, env_id, *facts):
        with np.printoptions(floatmode="unique"):
            self.logs[env_id].append(repr(facts))

    def get_env_actions(self, observations, states):
        if self.turns.total() == 3 * 40 and len(observations) == 3:
            raise KeyboardInterrupt
        commands = {e: self.command(e, *observations[e], *states[e]) for e in observations}
        added, self.to_add = self.to_add, 0
        return added, commands

    def command(self, env_id, agents, obs, shared, state, terminated, truncated):
        if self.turns[env_id] == 40:  # not CLOSE, on which rlgym-learn can mix up the other envs
            return EnvAction.DEFER()
        self.note(env_id, agents, obs, shared, summary(state), terminated, truncated)
        self.turns[env_id] += 1
        turn = self.turns[env_id]
        options = {"send_state": turn % 2 == 0}
        if self.setter and turn % 3 == 0:
            options["shared_info_setter_option"] = self.setter(turn)
        if turn == 3:
            self.saved[env_id] = state, self.last_ids[env_id]
        if turn in (5, 6, 21, 40):
            return EnvAction.DEFER()
        if turn in (8, 11):
            state, links = self.saved[env_id]
            links = dict(list(links.items())[1:]) if turn == 8 else None
            return EnvAction.SET_STATE(state, prev_timestep_id_dict_option=links, **options)
        if turn in (19, 24, 25):
            return EnvAction.RESET(**options)
        return EnvAction.STEP([np.array([digest(each) % 9]) for each in obs], **options)

    def process_timestep_data(self, timestep_data):
        for env_id, (timesteps, shared, state) in timestep_data.items():
            self.note(env_id, shared, summary(state))
            self.last_ids[env_id] = {step.agent_id: step.timestep_id for step in timesteps}
            for step in timesteps:
                assert step.env_id == env_id and step.timestep_id not in self.numbers
                self.numbers[step.timestep_id] = len(self.logs[env_id])
                link = self.numbers[step.previous_timestep_id]
                flags = step.terminated, step.truncated
                self.note(env_id, link, step.agent_id, step.obs, step.action, step.reward, flags)
                self.note(env_id, step.next_obs)

    def set_space_types(self, spaces):
        for env_id, by_agent in spaces.items():
            self.note(env_id, None if self.setter else by_agent)  # see `sharing_serdes`

    def handle_env_closes(self, reasons):
        for env_id, reason in reasons.items():
            self.note(env_id, reason)

    def load(self, config):
        pass

    def save_checkpoint(self):
        pass

    def cleanup(self):
        pass


def summary(state):
    cars = getattr(state, "cars", None)
    return state if cars is None else {name: car.physics.position for name, car in cars.items()}


class Unhurried:
    """rlgym-learn can miss a reply that comes at once, and then waits for 5 s."""

    def __init__(self, make_env):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self.env = make_env()

    def __getattr__(self, name):
        if name in ("step", "reset", "set_state", "close"):
            time.sleep(0.01)
        return getattr(self.env, name)


def assert_same_on_both(make_env, serdes, setter=None, **process):
    logs = []
    for coordinator in (rlgym_learn.LearningCoordinator, LearningCoordinator):
        script = Script(setter)
        coordinator(partial(Unhurried, make_env), script, config(serdes, **process)).start()
        assert list(script.turns.values()) == [40] * 3
        logs.append(sorted(script.logs.values()))
    for stock, ours in zip(*logs, strict=True):
        assert ours == stock


@dataclass
class Score:
    goals: int = 0
    saves: int = 0
    secret: str = "kept"


class Sharing(Relay):
    """Shares more than its serde type takes, and some of that cannot be pickled."""

    def __init__(self):
        super().__init__([3, 2, 4])
        self.shared_info |= {
            "a_zero": 0,
            "lock": threading.Lock(),
            "level": 0,
            "scores": (Score(1, 2, "dropped"),) * 3,
            "by_car": {"car-0": np.float32(0.5)},
            "mixed": (None, {4, 5}, b"\0", True, 1j, Fraction(1, 3)),
            "either": [3, "three"],
        }


class Renaming(Sharing):
    def step(self, actions):
        tables = super().step(actions)
        self.agents = [f"car-{i}-at-{self.state}" for i in range(len(self.agents))]
        return tuple(dict(zip(self.agents, table.values(), strict=True)) for table in tables)


def halved(obs):
    return (obs / 2).astype(np.float32)


def shifted(obs, offset):
    return obs + 1


def is_text(value):
    return int(isinstance(value, str))


def sharing_serdes():
    fields = {"goals": Serde.INT(), "saves": Serde.FLOAT()}
    mixed = [Serde.OPTION(Serde.INT()), Serde.SET(Serde.FLOAT()), Serde.BYTES(), Serde.BOOL()]
    mixed += [Serde.COMPLEX(), Serde.PICKLE()]
    shared = {
        # rlgym-learn reads a new env's spaces from where its shared info is. This makes them empty.
        "a_zero": Serde.INT(),
        "steps": Serde.INT(),
        "level": Serde.OPTION(Serde.FLOAT()),
        "scores": Serde.TUPLE(
            [
                Serde.DATACLASS(Score, InitStrategy.ALL(), fields),
                Serde.DATACLASS(Score, InitStrategy.SOME(["goals"]), fields),
                Serde.DATACLASS(Score, InitStrategy.NONE(), fields),
            ]
        ),
        "by_car": Serde.DICT(Serde.STRING(), Serde.FLOAT()),
        "mixed": Serde.TUPLE(mixed),
        "either": Serde.LIST(Serde.UNION([Serde.FLOAT(), Serde.STRING()], is_text)),
    }
    return serde_types(
        obs=Serde.NUMPY(np.float32, NumpySerdeConfig.STATIC((1, 3), halved, shifted)),
        shared_info=Serde.TYPEDDICT(shared),
        shared_info_setter=Serde.TYPEDDICT({"level": Serde.INT()}),
        state=Serde.INT(),
    )


@pytest.mark.parametrize("make_env", [Sharing, Renaming])
def test_a_scripted_controller_sees_the_same_on_both_back_ends(make_env):
    assert_same_on_both(
        make_env,
        sharing_serdes(),
        lambda turn: {"level": turn, "steps": "not in the serde type"},
        recalculate_agent_id_every_step=make_env is Renaming,
    )


def test_a_scripted_controller_sees_the_same_rocketsim_on_both_back_ends():
    state = Serde.PYTHONSERDE(GameStatePythonSerde(Serde.STRING()))
    assert_same_on_both(match, serde_types(state=state))


@pytest.mark.late
def test_ppo_completes_updates_on_rocketsim(monkeypatch):
    import torch
    from rlgym_learn_algos import ppo

    # Its buffers ask for pinned memory, which takes a GPU.
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, pin_memory=False, **k: empty(*a, **k))
    weights = []

    def actor_critic(obs_space, action_space, dtype, device, name):
        actor = ppo.DiscreteFF(obs_space[1], action_space[1], (16,), dtype, device)
        weights.extend((p, p.detach().clone()) for p in actor.parameters())
        return ppo.SeparateActorCritic(actor, ppo.BasicCritic(obs_space[1], (16,), dtype, device))

    controller = ppo.PPOAgentController(
        actor_critic_factory=actor_critic,
        optimizers_factory=lambda model, *_: [torch.optim.Adam(model.parameters())],
        experience_buffer=ppo.NumpyExperienceBuffer(ppo.GAETrajectoryProcessor()),
    )
    settings = ppo.PPOAgentControllerConfigModel(
        timesteps_per_iteration=400,
        learner_config=ppo.PPOLearnerConfigModel(batch_size=200, device="cpu"),
        experience_buffer_config=ppo.ExperienceBufferConfigModel(
            max_size=1000,
            trajectory_processor_config=ppo.GAETrajectoryProcessorConfigModel(),
            device="cpu",
        ),
    )
    coordinator = LearningCoordinator(match, controller, config(serde_types(), settings, 1300))
    assert type(coordinator.env_process_interface) is EnvProcessInterface
    assert rlgym_learn.learning_coordinator.EnvProcessInterface is not EnvProcessInterface
    coordinator.start()
    assert controller.cur_iteration == 3
    assert all(now.isfinite().all() and not now.equal(before) for now, before in weights)


# The interface alone


@pytest.fixture
def start():
    started = []

    def start(make_env=Relay, count=2, fraction=1.0, **options):
        started.append(EnvProcessInterface(make_env, serde_types(), fraction, "", 64, 0, False))
        started[-1].init_processes(count, **options)
        return started[-1]

    yield start
    for envs in started:
        envs.cleanup()


def steps(observations, action=0):
    return {
        env_id: EnvAction.STEP([np.array([action])] * len(agents))
        for env_id, (agents, _) in observations.items()
    }


def test_spaces_are_read_again_without_a_step(start):
    envs = start(count=1)
    envs.collect_env_responses({}, {})
    envs.send_env_actions({0: EnvAction.RESET()})
    _, _, obs, _, states, _ = envs.collect_env_responses({}, {})
    envs.send_env_actions({0: EnvAction.ENV_SPACES()})
    spaces = {0: {"car-0": (("real", 3), ("discrete", 9))}}
    assert envs.collect_env_responses(obs, states) == (0, {}, obs, {}, states, spaces)


def test_any_env_can_be_closed(start):
    envs = start(count=3)
    obs = envs.collect_env_responses({}, {})[2]
    envs.send_env_actions(steps(obs) | {1: EnvAction.CLOSE()})
    total, closed, obs, *_ = envs.collect_env_responses({}, {})
    assert (total, closed, sorted(obs)) == (6, {1: EnvCloseReason.CLOSE_SENT}, [0, 2])
    envs.send_env_actions(dict.fromkeys(obs, EnvAction.CLOSE()))
    closed = dict.fromkeys(obs, EnvCloseReason.CLOSE_SENT)
    assert envs.collect_env_responses({}, {}) == (0, closed, {}, {}, {}, {})


def test_spaces_arrive_beside_shared_info():
    envs = EnvProcessInterface(Sharing, sharing_serdes(), 1, "", 64, 0, False)
    spaces = envs.init_processes(1)
    envs.cleanup()
    assert spaces == {0: {f"car-{i}": (("real", 3), ("discrete", 9)) for i in range(3)}}


def test_no_timestep_is_lost_while_processes_and_the_minimum_change(start):
    envs, moves = start(count=3, fraction=0.5), random.Random(0)
    sent, seen, closed, spaces = Counter(), defaultdict(list), {}, {}
    for turn in range(200):
        _, now_closed, obs, timesteps, _, now_spaces = envs.collect_env_responses({}, {})
        closed, spaces = closed | now_closed, spaces | now_spaces
        for env_id, (env_steps, _, _) in timesteps.items():
            seen[env_id].append(env_steps[0])
        if not obs:
            break
        sent.update(obs.keys())
        envs.send_env_actions(steps(obs))
        if turn in (20, 60):
            envs.add_processes(2, 0.01 if turn == 20 else None)
        if turn in (10, 20, 40) or turn > 100:
            envs.delete_process()
        if moves.random() < 0.5:
            envs.increase_min_frac_process_responses_per_collection()
        else:
            envs.decrease_min_frac_process_responses_per_collection()
    assert closed == dict.fromkeys(range(7), EnvCloseReason.DELETED)
    assert (sorted(spaces), envs.n_procs) == ([3, 4, 5, 6], 0)
    assert {env_id: len(each) for env_id, each in seen.items()} == sent
    for each in seen.values():
        assert [step.obs[0] for step in each] == list(range(len(each)))
        ids = [step.timestep_id for step in each]
        assert [step.previous_timestep_id for step in each] == [None, *ids[:-1]]
    envs.add_processes(1)
    assert list(envs.collect_env_responses({}, {})[2]) == [7]


def test_the_minimum_moves_one_process_at_a_time(start):
    envs = start(count=4, fraction=0.45)
    up = [envs.increase_min_frac_process_responses_per_collection() for _ in range(3)]
    obs = envs.collect_env_responses({}, {})[2]
    for _ in range(20):
        envs.send_env_actions(steps(obs))
        obs = envs.collect_env_responses({}, {})[2]
        assert len(obs) == 4
    down = [envs.decrease_min_frac_process_responses_per_collection() for _ in range(5)]
    assert (up, down) == ([0.75, 1, 1], [0.75, 0.5, 0.25, 0, 0])


class Fragile(Relay):
    def step(self, actions):
        if actions["car-0"][0] == 1:
            raise OSError("the ball burst")
        if actions["car-0"][0] == 2:
            os._exit(3)
        return super().step(actions)


@pytest.mark.parametrize(("action", "cause"), [(1, "the ball burst"), (2, "exited with code 3")])
def test_an_env_that_fails_is_closed_and_the_other_goes_on(start, action, cause):
    envs, closed = start(Fragile), {}
    obs = envs.collect_env_responses({}, {})[2]
    with pytest.warns(RuntimeWarning, match=cause):
        envs.send_env_actions(steps(obs) | steps({1: obs[1]}, action))
        while not closed:
            total, closed, obs, *_ = envs.collect_env_responses({}, {})
            assert (total, list(obs)) == (3, [0])
            envs.send_env_actions(steps(obs))
    assert (closed, envs.n_procs) == ({1: EnvCloseReason.EXCEPTION}, 1)
    assert envs.collect_env_responses({}, {})[0] == 3


def test_an_env_that_cannot_start_is_an_error(start):
    with pytest.raises(rollout.EnvError, match=r"(?s)env 0 failed to start.*ZeroDivisionError"):
        start(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({1: EnvAction.STEP([np.zeros(1)])}, "expected 3 actions for env 1, found 1"),
        ({1: EnvAction.RESET(send_state=True)}, "state_serde_type"),
        ({1: EnvAction.SET_STATE(4)}, "state_serde_type"),
        ({1: EnvAction.RESET({"level": 1})}, "shared_info_setter_serde_type"),
        ({1: "reset"}, "expected an EnvAction"),
        ({9: EnvAction.RESET()}, "env 9 is not waiting"),
    ],
)
def test_a_wrong_command_sends_nothing(start, wrong, message):
    envs = start()
    obs = envs.collect_env_responses({}, {})[2]
    with pytest.raises((ValueError, TypeError), match=message):
        envs.send_env_actions(steps(obs) | wrong)
    envs.send_env_actions(steps(obs))
    assert envs.collect_env_responses({}, {})[0] == 6


class Shown(Relay):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def render(self):
        with open(self.path, "a") as screen:
            print("frame", self.state, file=screen)

    def close(self):
        with open(self.path, "a") as screen:
            print("closed", file=screen)


def test_one_env_renders_and_all_are_closed(start, tmp_path):
    envs = start(partial(Shown, tmp_path / "screen"), render=True, render_delay=0.001)
    for _ in range(2):
        envs.send_env_actions(steps(envs.collect_env_responses({}, {})[2]))
    envs.collect_env_responses({}, {})
    envs.cleanup()
    lines = (tmp_path / "screen").read_text().splitlines()
    assert lines == ["frame 0", "frame 1", "frame 2", "closed", "closed"]
