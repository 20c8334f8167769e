"""A compiled policy means the same as the eager one, or says why it cannot."""

import copy
import itertools
import math
import pickle
import random
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as D
from torch import nn

import rollout
from rollout import Act, Ragged
from rollout._data.batch import Infos
from rollout.torch import CompileError, Normalizer, Policy
from rollout.torch.tracing.tracer import Tracer
from tests.torch.support import Net, Pair, assert_close, batch_of, normal_batch

SETTINGS = SimpleNamespace(scale=1.0)
OFFSET = 0.0


class Agent(nn.Module):
    sharpness = 1.0

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.head, self.tied = nn.Linear(4, 2), nn.Linear(4, 4)
        self.tied.weight = self.body[0].weight
        self.norm = Normalizer(spaces.Box(-9, 9, (4,)))
        self.register_buffer("mean", torch.zeros(4, dtype=torch.float64))
        self.plain, self.array = torch.ones(4), np.ones(2, np.float32)
        self.options, self.greedy, self.activation = {"gains": [1.0]}, False, torch.tanh

    def forward(self, obs):
        x = self.norm((obs - self.mean).float()) * self.plain * SETTINGS.scale + OFFSET
        logits = self.head(self.activation(self.tied(self.body(x)))) * self.options["gains"][0]
        logits = logits * torch.as_tensor(self.array) * self.sharpness * getattr(self, "late", 1)
        choice = D.Categorical(logits=logits)
        action = logits.argmax(1) if self.greedy else choice.sample()
        return Act(action, {"log_prob": choice.log_prob(action), "logits": logits})


@pytest.fixture
def traces(monkeypatch):
    """Gets an item for each trace."""
    made, trace = [], Tracer.trace
    monkeypatch.setattr(Tracer, "trace", lambda *given: made.append(1) or trace(*given))
    return made


def test_new_weights_are_followed_without_a_trace(traces):
    agent, batch = Agent(), normal_batch(5)
    pair = Pair(agent)
    before = pair.check(batch)
    for change in (
        lambda: agent.head.weight.data.mul_(2),
        lambda: torch.no_grad()(agent.tied.bias.add_)(1),
        lambda: setattr(agent.head.bias, "data", torch.ones(2)),
        lambda: setattr(agent.head, "bias", nn.Parameter(-torch.ones(2))),
        lambda: setattr(agent, "mean", agent.mean + 1),
        lambda: setattr(agent, "plain", agent.plain * 2),
        lambda: setattr(agent, "head", nn.Linear(4, 2)),
        lambda: agent.norm.update(batch.obs),
        lambda: agent.load_state_dict(Agent().state_dict()),
        lambda: agent.share_memory().head.bias.data.add_(1),
        lambda: pair.compiled.set_weights(Policy(Agent()).get_weights()),
        lambda: nn.utils.vector_to_parameters(torch.randn(34), agent.parameters()),
    ):
        change()
        agent.train(not agent.training)
        before, last = pair.check(batch), before
        assert not np.allclose(before.extras["logits"], last.extras["logits"])
    assert len(traces) == 1


def test_other_changes_are_followed(monkeypatch):
    agent, batch = Agent(), normal_batch(5)
    pair = Pair(agent)
    before = pair.check(batch)
    for change in (
        lambda: agent.options["gains"].insert(0, 2.0),
        lambda: agent.array.fill(0.5),
        lambda: setattr(agent, "activation", torch.sin),
        lambda: setattr(agent, "late", 3),
        lambda: monkeypatch.setattr(Agent, "sharpness", 0.5),
        lambda: setattr(agent, "sharpness", 2.0),
        lambda: monkeypatch.setattr(SETTINGS, "scale", 2.0),
        lambda: monkeypatch.setitem(globals(), "OFFSET", 1.0),
        lambda: setattr(agent.tied, "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: setattr(agent.tied.weight, "data", agent.tied.weight.data.t()),
        lambda: agent.tied.weight.data.neg_(),
        lambda: agent.body.append(nn.ReLU()),
        lambda: agent.body.__setitem__(1, nn.Softplus()),
        lambda: agent.head.register_forward_hook(lambda _, __, result: -result),
        lambda: setattr(agent, "greedy", True) or agent.head.bias.data.add_(1),
    ):
        change()
        before, last = pair.check(batch), before
        assert not np.allclose(before.extras["logits"], last.extras["logits"])
    pair.compiled.module = pair.eager.module = Agent()
    pair.check(batch)


def test_tensors_keep_their_places_when_attributes_change_their_order():
    pair = Pair(net := Net(lambda net, x: x * net.a + net.b, a=torch.ones(4), b=torch.zeros(4)))
    pair.check_sizes()
    net.a = vars(net).pop("a")
    pair.check_sizes()


def test_a_closure_is_followed():
    scale, layer = 1, nn.Linear(4, 2)
    pair = Pair(Net(torch.no_grad()(lambda _, x: layer(x) * scale)))
    pair.check_sizes()
    scale, layer = 2, nn.Linear(4, 3)
    pair.check_sizes()


def test_a_weak_reference_is_followed_and_a_generator_is_used():
    trainer = Net(None, scale=1)
    net = Net(
        lambda net, x: torch.rand(len(x), generator=net.noise) * net.owner[0].scale,
        owner=[weakref.proxy(trainer)],
        noise=torch.Generator().manual_seed(3),
    )
    policy, oracle = Policy(net, compile=True), torch.Generator().manual_seed(3)
    for trainer.scale in (1, 2, 3):
        expected = torch.rand(3, generator=oracle) * trainer.scale
        assert_close(policy(normal_batch(3)), expected.numpy())


def test_a_float64_module_and_an_empty_batch():
    Pair(Net(lambda net, x: D.Normal(net.mean(x), 1).sample(), mean=nn.Linear(4, 2))).check_sizes(
        sizes=(2, 0)
    )
    Pair(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.LayerNorm(3)).double()).check_sizes()


def explore(net, x):
    if net.epsilon <= 0:
        return x.argmax(1)
    epsilon = max(net.epsilon, 1 - net.steps / 20)
    return torch.where(
        torch.full((len(x),), epsilon) > torch.rand(len(x)),
        torch.randint(4, (len(x),)),
        x.argmax(1),
    )


def test_a_decaying_epsilon_is_fed_to_the_graph(traces):
    net = Net(explore, epsilon=1.0, steps=20, history=[])
    pair = Pair(net)
    for step in range(30):
        pair.check(normal_batch(50), step)
        net.epsilon *= 0.9
        net.steps = 20 if step % 4 else 2
        net.history.append(step)
        assert type(net.epsilon) is float
    assert len(traces) <= 4  # each number's first change, and each side of `max`
    net.epsilon = 0.0
    pair.check(normal_batch(50))


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: x * math.exp(net.value),
        lambda net, x: x * (net.value in {2, 4}),
        lambda net, x: x * isinstance(net.value, int),
        lambda net, x: x[:, : net.value],
        lambda net, x: torch.full_like(x, net.value),
        lambda net, x: x * np.sqrt(net.value),
    ],
)
def test_a_number_that_python_computes_with_is_followed(function):
    pair = Pair(net := Net(function))
    for net.value in (1, 3, 2, 4, 1):
        pair.check(normal_batch(2))


def test_what_would_be_traced_for_ever_is_refused(monkeypatch):
    monkeypatch.setattr("rollout.torch.compiled._RETRACES", 5)
    policy = Policy(net := Net(lambda net, x: x * np.sqrt(net.epsilon)), compile=True)
    with pytest.raises(CompileError, match=r"module\.epsilon, which keeps .* make it a buffer"):
        for net.epsilon in np.linspace(1, 0):
            policy(normal_batch(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x if x.sum() > 0 else -x,
        lambda _, x: x if (x > 1).any() or (x < 1).all(1).all() else -x,
        lambda _, x: x if len(x) > 3 else x * x.shape[0],
        lambda _, x: torch.stack([row.max() for row in x]),
        lambda _, x: x + torch.randn(4) if torch.rand(()) < 0.5 else x * torch.rand(1),
        lambda _, x: x * 2 if torch.equal(x, x.abs()) or x[0, 0].relu() else x,
    ],
)
def test_branches_and_loops_are_taken_as_in_eager_mode(function):
    Pair(Net(function)).check_sizes(sizes=(3, 4, 1) * 5)


def count(net, x):
    net.calls += 1
    return x


def forgive(_, x):
    try:
        return torch.from_numpy(x.numpy() * 2)
    except Exception:
        return x


def remember(net, x):
    net.last = x
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: torch.linalg.eigvalsh(x.T @ x), r"linalg_eig.*test_compile.py:\d+: .*eigv"),
        (lambda _, x: torch.poisson(x.abs()), "operation poisson"),
        (lambda _, x: x[x > 0], "nonzero.*torch.where"),
        (lambda _, x: x * x.max().item(), r"item\(\)"),
        (lambda _, x: torch.as_tensor(x.numpy() * 2), r"numpy\(\)"),
        (lambda _, x: np.tanh(x), "__array__"),
        (lambda _, x: torch.tensor(x.tolist()), "tolist"),
        (lambda _, x: torch.tensor([x[0, 0]]), "list of tensors"),
        (lambda _, x: torch.LongTensor([x.argmax()]), "list of tensors"),
        (lambda _, x: x[:, [x[0].argmax()]], "list of tensors"),
        (lambda _, x: x.tensor_split(x.argmax(1), 1), r"item\(\)"),
        (lambda _, x: x.half(), "float16"),
        (lambda _, x: x if random.random() < 2 else -x, "draw from random"),
        (lambda _, x: x if np.random.rand() < 2 else -x, "draw from numpy.random"),
        (lambda net, x: x if net.rng.random() < 2 else -x, "draw from module.rng"),
        (lambda _, x: x if np.random.default_rng().random() < 2 else -x, "made in the call"),
        (lambda net, x: x * next(net.ticks), "differs each time"),
        (lambda net, x: x * net.total.add_(1), "in-place change"),
        (lambda net, x: setattr(net.total, "data", x.sum()) or x, r"\.data"),
        (lambda net, x: net.seen.append(1) or x, r"changes module\.seen"),
        (lambda _, x: x if time.time() else -x, "time"),
        (lambda _, x: torch.manual_seed(0) and torch.rand(3), "manual_seed"),
        (forgive, r"numpy\(\)"),
        (count, r"changes module\.calls"),
        (remember, r"changes module\.last"),
    ],
)
def test_what_a_graph_cannot_do_is_named(function, message):
    net = Net(function, calls=0, seen=[], rng=np.random.default_rng(), ticks=itertools.count())
    net.register_buffer("total", torch.zeros(()))
    with pytest.raises(CompileError, match=message):
        Policy(net, compile=True)(normal_batch(3))
    assert net.total == 0


def test_a_cache_may_fill_in_the_first_call():
    def act(net, x):
        if net.table is None:
            net.table = torch.arange(4.0)
            return -x
        return x * net.table

    policy, batch = Policy(Net(act, table=None), compile=True), normal_batch(2)
    assert_close(policy(batch), -batch.obs)
    assert_close(policy(batch), batch.obs * np.arange(4, dtype=np.float32))


def test_what_an_import_in_the_call_does_is_no_part_of_it(tmp_path, monkeypatch):
    def act(_, x):
        import imported_late

        return x * imported_late.SCALE

    (tmp_path / "imported_late.py").write_text("import random\nSCALE = random.Random().random()")
    monkeypatch.syspath_prepend(tmp_path)
    pair = Pair(Net(act))
    pair.check_sizes()
    sys.modules["imported_late"].SCALE = 3
    pair.check_sizes()


def test_modules_that_are_elsewhere_or_scripted_are_refused():
    with pytest.raises(CompileError, match=r"module\.weight, which is on meta"):
        Policy(nn.Linear(2, 2, device="meta"), compile=True)
    with pytest.raises(CompileError, match="lazy"):
        Policy(nn.LazyLinear(2), compile=True)
    with pytest.raises(CompileError, match="TorchScript"):
        Policy(torch.jit.script(nn.Linear(2, 2)), compile=True)


def test_modes_are_followed_without_eval_mode():
    pair = Pair(net := nn.BatchNorm1d(4).eval(), eval_mode=False)
    pair.check_sizes()
    net.train()
    with pytest.raises(CompileError, match="BatchNorm"):
        pair.compiled(normal_batch(3))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda _, x: D.Categorical(logits=x, validate_args=True).sample(), ValueError),
        (lambda _, x: torch.multinomial(x.softmax(1), 1), RuntimeError),
        (lambda _, x: torch.multinomial(x.abs(), 1), RuntimeError),
    ],
)
def test_nan_raises_what_torch_raises(function, error):
    policy, batch = Policy(Net(function), compile=True), normal_batch(3)
    policy(batch)
    batch.obs[1, 2] = np.nan
    with pytest.raises(error, match=r"(?i)nan"):
        policy(batch)
    policy(normal_batch(3))


def test_nested_inputs_masks_and_state():
    def act(net, obs, mask, state=None):
        x = obs["image"].flatten(1) / 255 + obs["pair"][0] + obs["pair"][1][:, None]
        h, c = net.cell(x, state and tuple(state["lstm"]))
        logits = torch.where(mask, h, -math.inf)
        return Act({"move": D.Categorical(logits=logits).sample()}, {"x": x}, {"lstm": [h, c]})

    pair = Pair(Net(act, cell=nn.LSTMCell(4, 3)), info_keys=["mask"])
    rng, state = np.random.default_rng(0), None
    for step in range(4):
        obs = {
            "image": rng.integers(256, size=(5, 2, 2), dtype=np.uint8),
            "pair": (rng.normal(size=(5, 8))[:, ::2], rng.integers(3, size=5)),
            "text": np.array(["unused"] * 5, object),
            "items": Ragged.from_lengths(np.ones(step), [step, 0, 0, 0, 0]),
        }
        infos = Infos.of({"mask": np.arange(3) != rng.integers(3)} for _ in range(5))
        state = pair.check(batch_of(obs, infos=infos, state=state)).state
    with pytest.raises(CompileError, match=r"obs\['items'\], which is ragged"):
        Policy(Net(lambda _, obs: obs["items"].values), compile=True)(batch_of(obs))


def test_results_belong_to_the_caller():
    policy = Policy(Net(lambda _, x: (x, x, x + 1)), compile=True)
    first = policy(batch := normal_batch(3))
    policy(normal_batch(3, seed=1))
    assert_close(first, (batch.obs, batch.obs, batch.obs + 1))


def test_threads_may_share_a_policy():
    policy = Policy(Net(lambda _, x: x * 2), compile=True)
    batches = [normal_batch(100 + seed % 3, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(policy, batches)), [each.obs * 2 for each in batches])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights(duplicate):
    policy, batch = Policy(nn.Linear(4, 2), compile=True), normal_batch(3)
    expected = policy(batch)
    other = duplicate(policy)
    assert_close(other(batch), expected)
    other.set_weights({key: 0 * value for key, value in policy.get_weights().items()})
    assert not other(batch).any()
    assert_close(policy(batch), expected)


def test_collecting_repeats_from_a_seed_also_after_a_fork():
    def collect(policy):
        torch.manual_seed(1)
        with rollout.Pool("CartPole-v1", 6, num_workers=2, seed=0, ordered=True) as pool:
            data = rollout.Collector(pool, policy).collect(steps=20)
        return data.action, data.extras["log_prob"]

    pair = Pair(Agent())
    first = collect(pair.compiled)
    np.testing.assert_array_equal(collect(pair.compiled), first)
    assert_close(first, collect(pair.eager))
