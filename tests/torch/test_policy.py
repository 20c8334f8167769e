import copy
import pickle
from collections import OrderedDict, UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MappingProxyType

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensordict import TensorDict
from torch import nn

import rollout
from rollout import Act, Batch, Ragged
from rollout._codec.portable import Portable
from rollout._data.batch import Infos
from rollout.torch import Policy, to_numpy, to_tensors
from tests.support.envs import Counter, Echo


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def batch_of(obs, **columns):
    return Batch.of(env_id=np.arange(len(obs)), obs=obs, **columns)


def collect(env, policy, steps, num_envs=4):
    with rollout.Pool(env, num_envs, num_workers=2, seed=0) as pool:
        return rollout.Collector(pool, policy).collect(steps=steps)


def test_actions_and_extras_are_those_of_the_module():
    torch.manual_seed(0)
    network = nn.Linear(4, 2)
    module = Calling(lambda obs: Act(network(obs).argmax(1), {"logits": network(obs)}))
    data = collect("CartPole-v1", Policy(module), 30)
    logits = network(torch.from_numpy(data.obs)).detach().numpy()
    np.testing.assert_allclose(data.extras["logits"], logits, atol=1e-6)
    np.testing.assert_array_equal(data.action, data.extras["logits"].argmax(1))


def test_nested_and_ragged_data_goes_in_and_out_as_tensors():
    items = spaces.Sequence(spaces.Box(-1, 1, (2,), np.float32), stack=True)
    space = spaces.Dict(items=items, pair=spaces.Tuple([spaces.Discrete(3), spaces.Text(4)]))

    def negate(obs):
        values, offsets = obs["items"].values, obs["items"].offsets
        number, text = obs["pair"]
        assert all(map(torch.is_tensor, (values, offsets, number)))
        return {"items": Ragged(-values, offsets), "pair": ((number + 1) % 3, text)}

    data = collect(partial(Echo, space), Policy(Calling(negate)), 5)
    after = data.next_obs
    assert len(data.obs["items"].values)
    np.testing.assert_array_equal(after["items"].values, -data.obs["items"].values)
    np.testing.assert_array_equal(after["items"].offsets, data.obs["items"].offsets)
    np.testing.assert_array_equal(after["pair"][0], (data.obs["pair"][0] + 1) % 3)
    np.testing.assert_array_equal(after["pair"][1], data.obs["pair"][1])


def test_recurrent_state_follows_each_life():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTMCell(1, 3)

        def forward(self, obs, state=None):
            state = self.cell(obs, state)
            return Act(state[0].argmax(1), {"hidden": state[0]}, state)

    module = Recurrent()
    data = collect([partial(Counter, length) for length in (2, 3, 4, 5)], Policy(module), 12)
    state, expected = None, []
    for step in range(5):
        state = module.cell(torch.tensor([[float(step)]]), state)
        expected.append(state[0][0].detach().numpy())
    np.testing.assert_allclose(data.extras["hidden"], np.array(expected)[data.step], atol=1e-6)


Pair = namedtuple("Pair", "h c")


@pytest.mark.parametrize(
    ("pack", "key"),
    [
        (Pair, 0),
        (lambda h, c: [h, c], 0),
        (lambda h, c: OrderedDict(h=h, c=[Pair(c, c)]), "h"),
        (lambda h, c: UserDict(h=h, c=c), "h"),
        (lambda h, c: MappingProxyType({"h": h, "c": c}), "h"),
        (lambda h, c: TensorDict({"h": h, "inner": {"c": c}}, [len(h)], device="cpu"), "h"),
    ],
    ids=["namedtuple", "list", "nested", "userdict", "proxy", "tensordict"],
)
def test_state_keeps_its_containers_and_extras_may_be_a_tensordict(pack, key):
    def act(obs, state=None):
        zeros = torch.zeros(len(obs), 1)
        assert state is None or type(state) is type(pack(zeros, zeros))
        count = zeros if state is None else state[key]
        extras = TensorDict({"count": count[:, 0].bfloat16()}, [len(obs)])
        return Act(zeros[:, 0].long(), extras, pack(count.add(1), zeros))

    data = collect(partial(Counter, 3), Policy(Calling(act)), 7, num_envs=2)
    assert data.extras["count"].tolist() == data.step.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_floats_follow_the_module_and_integers_stay(dtype):
    seen = []
    module = Calling(lambda obs: seen.append(obs) or obs["x"])
    policy = Policy(module)
    module.to(dtype)
    obs = {"x": np.full(2, 0.5), "image": np.ones(2, np.uint8)}
    assert policy(batch_of(obs)).tolist() == [0.5, 0.5]
    assert (seen[0]["x"].dtype, seen[0]["image"].dtype) == (dtype, torch.uint8)


@pytest.mark.parametrize(
    ("module_dtype", "state_dtype"), [(torch.float32, torch.float64), (torch.bfloat16,) * 2]
)
def test_state_comes_back_in_its_own_dtype(module_dtype, state_dtype):
    def act(obs, state=None):
        seen.append(state)
        return Act(obs, state=torch.ones(2, dtype=state_dtype))

    seen = []
    policy = Policy(Calling(act).to(module_dtype))
    policy(batch_of(np.zeros(2), state=policy(batch_of(np.zeros(2))).state))
    assert seen[0] is None
    assert seen[1].dtype == state_dtype


def test_inputs_follow_the_module_to_its_device():
    module = Calling(lambda obs: np.array([obs.device.type]))
    module.scale = nn.Parameter(torch.ones((), device="meta"))
    assert Policy(module)(batch_of(np.zeros(1))).tolist() == ["meta"]


def test_inputs_follow_tensors_and_layers_that_are_replaced():
    module = Calling(lambda obs: np.array([f"{obs.device.type} {obs.dtype}"]))
    policy = Policy(module)

    def seen():
        return policy(batch_of(np.zeros(1))).item()

    module.load_state_dict({"scale": torch.ones((), dtype=torch.float16)}, assign=True)
    assert seen() == "cpu torch.float16"
    module.scale = None
    module.register_buffer("count", torch.ones(1, dtype=torch.int64, device="meta"))
    assert seen() == "meta torch.float32"
    module.register_buffer("mean", torch.ones(1))
    module.double()
    assert seen() == "cpu torch.float64"
    module.head = nn.Sequential(nn.Tanh(), nn.Linear(1, 1, dtype=torch.bfloat16))
    assert seen() == "cpu torch.bfloat16"
    policy.module = Calling(module.function)
    assert seen() == "cpu torch.float32"


def test_info_keys_arrive_as_keywords():
    module = Calling(lambda obs, mask: mask.int().argmax(1))
    infos = Infos.of([{"mask": np.array([False, True])}, {}])
    batch = batch_of(np.zeros(2), infos=infos)
    assert Policy(module, info_keys={"mask": True})(batch).tolist() == [1, 0]
    with pytest.raises(KeyError, match="row 1 has no 'mask'"):
        Policy(module, info_keys=["mask"])(batch)


def test_modes_and_threads_hold_inside_a_call_only_even_if_it_raises():
    def fail(obs):
        modes = module.training, module.dropout.training, torch.is_inference_mode_enabled()
        raise RuntimeError(*modes, torch.get_num_threads())

    module = Calling(fail)
    module.dropout, module.frozen = nn.Dropout(), nn.Dropout().eval()
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(RuntimeError) as raised:
            Policy(module)(batch_of(np.zeros(1)))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert raised.value.args == (False, False, True, 1)
    assert [layer.training for layer in module.modules()] == [True, True, False]
    assert not torch.is_inference_mode_enabled()


def drops(function):
    return bool((function(torch.ones(200)) == 0).any())


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


@pytest.mark.parametrize(
    "reach",
    [
        lambda layer: layer,
        lambda layer: layer.forward,
        lambda layer: lambda x: layer(x),
        lambda layer: torch.compile(layer, backend="eager", fullgraph=True),
    ],
    ids=["layer", "method", "closure", "compiled"],
)
def test_only_the_calling_thread_sees_eval_mode(reach):
    module = Calling(lambda obs: np.array([drops(module.drop), elsewhere(drops, module.drop)]))
    policy = Policy(module)
    module.layer = nn.Dropout()
    module.drop = reach(module.layer)
    assert drops(module.drop)
    assert policy(batch_of(np.zeros(2))).tolist() == [False, True]
    assert drops(module.drop)


def test_a_mode_set_during_a_call_holds_for_the_thread_that_set_it():
    def act(obs):
        elsewhere(module.theirs.eval)
        elsewhere(module.frozen.train)
        module.ours.eval()
        module.noisy.train()
        module.built = nn.Dropout().eval()
        return np.array([layer.training for layer in module.children()])

    module = Calling(act)
    module.theirs, module.frozen = nn.Dropout(), nn.Dropout().eval()
    module.ours, module.noisy = nn.Dropout(), nn.Dropout().eval()
    assert Policy(module)(batch_of(np.zeros(5))).tolist() == [False, False, False, True, False]
    assert [layer.training for layer in module.children()] == [False, True, True, False, False]


def test_collecting_leaves_batch_norm_alone_unless_asked():
    module = nn.BatchNorm1d(1)
    batch = batch_of(np.float32([[1], [3]]))
    Policy(module)(batch)
    assert module.running_mean.item() == 0
    Policy(module, eval_mode=False)(batch)
    assert module.running_mean.item() > 0


def test_another_method_can_act():
    module = Calling(None)
    module.greedy = torch.neg
    assert Policy(module, "greedy")(batch_of(np.arange(2))).tolist() == [0, -1]


def test_weights_are_a_snapshot_that_loads_into_a_pickled_policy():
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    policy, batch = Policy(module), batch_of(np.ones((1, 2)))
    other = pickle.loads(pickle.dumps(policy))
    nn.init.constant_(module[0].weight, 2)
    weights, expected = policy.get_weights(), policy(batch)
    nn.init.zeros_(module[0].weight)
    for array in weights.values():
        array.flags.writeable = False  # as Ray delivers them
    other.set_weights(weights)
    np.testing.assert_array_equal(other(batch), expected)


def script_inside(module):
    return nn.Sequential(torch.jit.script(module))


def traced(module):
    return torch.jit.trace(module, torch.ones(1, 2))


@pytest.mark.parametrize("convert", [nn.Sequential, torch.jit.script, traced, script_inside])
@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_pickled_policy_acts_alike_and_takes_weights(convert, pickler):
    policy, batch = Policy(convert(nn.Linear(2, 2))), batch_of(np.ones((1, 2)))
    other = pickle.loads(pickler.dumps(policy))
    np.testing.assert_array_equal(other(batch), policy(batch))
    other.set_weights({key: 0 * value for key, value in policy.get_weights().items()})
    assert policy(batch).all() and not other(batch).any()


@pytest.mark.parametrize("convert", [torch.jit.script, script_inside])
def test_torchscript_acts_in_eval_mode_and_keeps_its_own_modes(convert):
    layers = nn.Dropout(0.5), nn.BatchNorm1d(2, eps=1e-12), nn.Dropout(0.5).eval()
    module, batch = convert(nn.Sequential(*layers)), batch_of(np.ones((64, 2)))
    modes = [layer.training for layer in module.modules()]
    np.testing.assert_allclose(Policy(module)(batch), 1)
    with pytest.raises((RuntimeError, torch.jit.Error)):
        Policy(module)(batch_of(np.ones((4, 3))))
    assert [layer.training for layer in module.modules()] == modes
    assert not np.allclose(Policy(module, eval_mode=False)(batch), 1)


@pytest.mark.parametrize(
    "convert", [traced, lambda m: torch.jit.freeze(torch.jit.script(m.eval()))]
)
def test_torchscript_with_a_fixed_mode_acts(convert):
    module, obs = convert(nn.Sequential(nn.Linear(2, 2))), torch.ones(1, 2)
    np.testing.assert_allclose(Policy(module)(batch_of(obs.numpy())), module(obs).detach())


def test_what_was_on_a_gpu_loads_on_the_cpu(monkeypatch):
    module = nn.Linear(2, 2)
    module.device, module.noise = torch.device("cuda:1"), torch.Generator().manual_seed(3)
    torch.rand(3, generator=module.noise)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    pickled, function = pickle.dumps(Policy(module)), Portable(lambda: module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = [pickle.loads(pickled).module]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # but it is not ours
    loaded.append(function.unpack(gpus=False)())
    for other in loaded:
        assert other.device == other.weight.device == torch.device("cpu")
        assert other.weight.equal(module.weight)
        assert other.noise.get_state().equal(module.noise.get_state())


def test_policies_that_share_a_module_still_do_as_copies():
    module = nn.Linear(2, 2)
    policies = Policy(module), Policy(module)
    for one, other in (Portable(policies).unpack(), copy.deepcopy(policies)):
        assert one.module is other.module is not module
    assert copy.copy(policies[0]).module is module


@pytest.mark.filterwarnings("error")
@given(
    arrays.arrays(
        st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8"]),
        arrays.array_shapes(min_side=0),
    ),
    st.sampled_from([1, -1, 2]),
    st.booleans(),
)
def test_any_array_survives_the_round_trip(array, stride, writeable):
    array = array[::stride]
    array.flags.writeable = writeable
    tensors = to_tensors({"a": (array,)})
    assert torch.is_tensor(tensors["a"][0])
    np.testing.assert_array_equal(to_numpy(tensors)["a"][0], array, strict=True)


def test_a_rollout_is_refused_in_place_of_its_columns():
    with rollout.Pool("CartPole-v1", 2, num_workers=0) as pool:
        data = rollout.Collector(pool, lambda batch: np.zeros(len(batch), int)).collect(steps=2)
    for table in (data, {"role": data}, data.bootstrap, data.episodes):
        with pytest.raises(TypeError, match="pass columns"):
            to_tensors(table)


def test_cpu_tensors_share_memory_with_their_arrays():
    array = np.zeros(3)
    assert np.shares_memory(to_numpy(to_tensors(array)), array)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Policy(len), TypeError, "expected an nn.Module"),
        (lambda: Policy(nn.Tanh(), "act"), ValueError, "a method of Tanh, found 'act'"),
        (lambda: Policy(nn.Tanh(), threads=0), ValueError, "threads to be at least 1"),
        (lambda: Policy(nn.Tanh(), info_keys="mask"), TypeError, "list of names"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_plain_policy_may_return_tensors_that_track_gradients():
    weight = torch.ones(1, requires_grad=True)

    def policy(batch):
        seen = torch.from_numpy(batch.obs) * weight
        return rollout.Act(torch.zeros(len(batch), dtype=torch.int32), {"seen": seen}, seen)

    with rollout.Pool("CartPole-v1", 2, num_workers=0) as pool:
        data = rollout.Collector(pool, policy).collect(steps=3)
    assert (data.extras["seen"] == data.obs).all()
    assert (data.bootstrap.state == data.obs[data.bootstrap_rows]).all()
