import math
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from torch import distributions as D
from torch import nn

import rollout.onnx
from rollout import Act, Misfit, UsageError
from rollout._data.batch import Infos
from rollout.actors.noise import reseed
from rollout.torch import CompileError, Normalizer, Policy, export
from tests import ROOT
from tests.torch.support import Net, assert_close, batch_of, normal_batch

BOX = spaces.Box(-9, 9, (4,))


@pytest.fixture
def exported(tmp_path, monkeypatch):
    def load(policy, space=BOX, **options):
        export(policy, tmp_path / "agent.onnx", space, **options)
        onnx.checker.check_model(tmp_path / "agent.onnx", full_check=True)
        return rollout.onnx.Policy(tmp_path / "agent.onnx", seed=0)

    monkeypatch.setattr("rollout.torch.exporting._CHECKED_ROWS", (1, 2, 4, 100))
    return load


def agent():
    def act(net, obs):
        choice = D.Categorical(logits=net.head(net.norm(obs)).view(len(obs), 2))
        action = choice.sample()
        share = torch.arange(len(obs)) / len(obs) * net.scale
        return Act(action, {"logits": choice.logits, "more": (choice.log_prob(action), share)})

    return Net(act, head=nn.Linear(4, 2), unused=nn.Linear(4, 1), norm=Normalizer(BOX), scale=2)


def test_a_file_acts_as_its_module_on_any_number_of_rows(exported):
    eager = Policy(module := agent())
    module.norm.update(normal_batch(9).obs * 3)
    policy = exported(eager)
    for rows in (1, 5, 3000):
        found, expected = policy(batch := normal_batch(rows)), eager(batch)
        chosen = expected.extras["logits"][np.arange(rows), found.action]
        assert_close(found.extras, expected.extras | {"more": (chosen, expected.extras["more"][1])})
    assert abs(found.action.mean() - np.exp(found.extras["logits"][:, 1]).mean()) < 0.03
    batch.obs[0] = np.nan
    with pytest.raises(UsageError, match="check of"):
        policy(batch)


def test_noise_has_its_distribution_and_follows_the_seed(exported):
    def draw(_, x):
        ones = torch.ones(len(x))
        beta, slow = D.Beta(ones, 3 * ones).sample(), ones.clone().exponential_(0.5)
        return torch.stack([beta, slow, ones.normal_(3, 2), torch.randint(2, 5, (len(x),))], 1)

    policy, batch = exported(Net(draw)), normal_batch(20_000)
    twin, actor = (pickle.loads(pickle.dumps(policy)) for _ in range(2))
    reseed(actor, np.random.SeedSequence(1))
    found = policy(batch)
    np.testing.assert_allclose(found.mean(0), [0.25, 2, 3, 3], rtol=0.03)
    np.testing.assert_allclose(found.var(0), [3 / 80, 4, 4, 2 / 3], rtol=0.06)
    assert (twin(batch) == found).all() and (actor(batch) != found).any()


def test_nested_observations_masks_and_state(exported):
    def act(net, obs, mask, state=None):
        x = net.conv(obs["image"] / 255).flatten(1) + obs["pair"][1][:, None]
        h, c = net.cell(x, state)
        return Act({"move": h.masked_fill(~mask, -math.inf).argmax(1)}, None, (h, c))

    parts = {"image": spaces.Box(0, 255, (1, 3, 3), np.uint8), "text": spaces.Text(3)}
    space = spaces.Dict(pair=spaces.Tuple([BOX, spaces.Discrete(3)]), **parts)
    module = Net(act, conv=nn.Conv2d(1, 1, 2), cell=nn.LSTMCell(4, 3))
    eager, rng, state = Policy(module, info_keys={"mask": True}), np.random.default_rng(0), None
    with pytest.raises(ValueError, match="example of the info 'mask'"):
        exported(eager, space)
    policy = exported(eager, space, infos={"mask": np.ones(3, bool)})
    policy.check_spaces(space, spaces.Dict(move=spaces.Discrete(3)))
    for _ in range(3):
        image = rng.integers(256, size=(2, 1, 3, 3), dtype=np.uint8)
        obs = {"image": image, "pair": (np.zeros((2, 4)), rng.integers(3, size=2))}
        batch = batch_of(obs, infos=Infos.of([{"mask": np.arange(3) == 1}, {}]), state=state)
        assert_close(found := policy(batch), eager(batch))
        state = found.state
    assert_close(exported(eager, space)(batch), found)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Box(0, 1, (5,)), None, r"obs: the file takes .* \(4,\), found float32 .* \(5,\)"),
        (spaces.Box(0, 1, (4,), np.uint8), None, "found uint8"),
        (spaces.Dict(x=BOX), None, r"takes an array obs, found obs\['x'\]"),
        (BOX, BOX, "action: the file gives rows of int64"),
        (BOX, spaces.Tuple([spaces.Discrete(2)]), r"gives an array action, found action\[0\]"),
    ],
)
def test_an_env_that_does_not_fit_is_refused(exported, observations, actions, message):
    policy = exported(Net(lambda _, x: x.argmax(1)))
    policy.check_spaces(spaces.Box(0, 1, (4,), np.float64), spaces.Discrete(4))
    with pytest.raises(Misfit, match=message):
        policy.check_spaces(observations, actions)
    with pytest.raises(Misfit, match=r"obs: .* found float32 and shape \(3,\)"):
        policy(normal_batch(2, (3,)))


def test_weights_come_from_a_torch_policy(exported):
    policy, other, batch = exported(agent()), Policy(agent()), normal_batch(3)
    other.module.norm.update(batch.obs)
    policy.set_weights(weights := other.get_weights())
    assert_close(policy.get_weights()["head.weight"], weights["head.weight"])
    for wrong in ({}, weights | {"typo": 1}, weights | {"head.bias": np.ones(3)}):
        with pytest.raises(Misfit):
            policy.set_weights(wrong)
    policy.set_weights(policy.get_weights())
    assert_close(policy(batch).extras["logits"], other(batch).extras["logits"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: x if len(x) > 1 else -x, "for 1 rows"),
        (lambda _, x: x * (len(x) < 90), "for 100 rows"),
        (lambda _, x: torch.stack([row.max() for row in x]), r"len\(obs\)"),
        (lambda _, x: x if x.sum() > 0 else -x, "a branch on a tensor.*test_export"),
        (lambda _, x, state=1: Act(x * state, None, x), "no state differs from zeros"),
        (lambda _, x: np.zeros(len(x)), "not a tensor"),
    ],
)
def test_what_one_graph_cannot_do_is_refused(exported, tmp_path, function, message):
    with pytest.raises(CompileError, match=message):
        exported(Net(function))
    assert not list(tmp_path.iterdir())


def test_a_failed_check_is_quoted_without_the_authors_folders(exported, tmp_path):
    def sample(_, x):
        normal = D.Normal(x, x.sum(1, keepdim=True) + 99)
        return normal.sample()

    policy, batch = exported(Net(sample)), normal_batch(3)
    batch.obs[:] = -99
    with pytest.raises(ValueError, match=r", at test_export.py:\d+: .*normal"):
        policy(batch)
    assert str(ROOT).encode() not in (tmp_path / "agent.onnx").read_bytes()


def test_a_file_from_elsewhere(tmp_path):
    def load(rows):
        text = f"""<ir_version: 8, opset_import: ["" : 18]>
            g (float[{rows}, 4] x) => (float[{rows}, 4] y, float[{rows}, 4] z) <float w = {{2.0}}>
            {{ y = Mul(x, w) z = Neg(x) }}"""
        onnx.save(onnx.parser.parse_model(text), tmp_path / "other.onnx")
        return rollout.onnx.Policy(tmp_path / "other.onnx")

    policy, batch = load("n"), normal_batch(3)
    policy.set_weights({"w": policy.get_weights()["w"] + 1})
    assert_close(policy(batch), Act(batch.obs * 3, {"z": -batch.obs}))
    with pytest.raises(Misfit, match="any number of rows"):
        load(1)
    with pytest.raises(Misfit, match="to be an ONNX model"):
        rollout.onnx.Policy(__file__)


def test_a_file_collects_without_torch(tmp_path):
    export(agent(), tmp_path / "agent.onnx", BOX)
    script = """if True:
        import sys, rollout.onnx
        with rollout.Pool("CartPole-v1", 4, num_workers=1) as pool:
            data = rollout.Collector(pool, rollout.onnx.Policy("agent.onnx")).collect(steps=9)
        print(data.extras["logits"].shape, "torch" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "(36, 2) False\n"


def test_a_collector_checks_the_file_at_the_start(tmp_path):
    export(nn.Linear(5, 1), tmp_path / "agent.onnx", spaces.Box(0, 1, (5,)))
    with rollout.Pool("CartPole-v1", num_workers=0) as pool, pytest.raises(rollout.Misfit):
        rollout.Collector(pool, rollout.onnx.Policy(tmp_path / "agent.onnx"))
