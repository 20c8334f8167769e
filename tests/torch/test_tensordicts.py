import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import ProbabilisticActor, QValueActor
from torchrl.objectives import ClipPPOLoss, DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE

import rollout
from rollout import Act, Misfit
from rollout.torch import Policy, to_tensordict, to_tensors
from tests.data.test_normalising import collect, nested_rollout
from tests.support.agents import Churn
from tests.support.envs import Counter, zeros

pytestmark = pytest.mark.late


@pytest.fixture(autouse=True, scope="module")
def shared_heap():
    """TorchRL's buffers count in multiprocessing's heap, which stays open and is no leak."""
    multiprocessing.RawValue("i")


def churned(seed):
    """Many agents, a reset that cuts lives, and two pools with the same life ids."""
    parts = []
    for _ in range(2):
        with rollout.Pool(Churn, 3, num_workers=0, seed=seed) as pool:
            collector = rollout.Collector(pool, zeros)
            parts += [collector.collect(steps=6), collector.collect(total=20)]
            pool.reset()
            parts.append(collector.collect(steps=5))
    return rollout.concat(parts)


@pytest.mark.parametrize("seed", range(4))
def test_torchrls_gae_gives_our_advantages(seed):
    data, critic = churned(seed), nn.Linear(3, 1 + seed // 2)
    if seed > 1:
        data.reward = data.reward[:, None] ** [1, 2]
    if seed % 2:
        data = data[np.random.default_rng(seed).permutation(len(data))[: len(data) * 3 // 4]]
    values = map(critic, to_tensors((data.obs, data.bootstrap.obs), dtype=torch.float32))
    expected, _ = rollout.gae(data, *values, 0.9, 0.8)
    td = to_tensordict(data, torch.float32)
    network = TensorDictModule(critic, ["observation"], ["state_value"])
    GAE(gamma=0.9, lmbda=0.8, value_network=network, vectorized=seed in (0, 3))(td)
    rows = td["collector", "row"].numpy()
    assert sorted(rows) == list(range(len(data)))
    np.testing.assert_allclose(td["advantage"].squeeze(1), expected[rows], atol=1e-3)
    assert (td["is_init"][:, 0].numpy() == ~np.isin(rows, data.next_row)).all()
    lives = set(zip(data.origin, data.life, strict=True))
    assert len(td["collector", "traj_ids"].unique()) == len(lives)


def test_ppo_starts_at_a_ratio_of_one():
    class Agent(nn.Linear):
        def forward(self, obs):
            choices = torch.distributions.Categorical(logits=super().forward(obs))
            action = choices.sample()
            return Act(action, {"action_log_prob": choices.log_prob(action)})

    agent, logits = Agent(4, 2), nn.Linear(4, 2)
    logits.load_state_dict(agent.state_dict())
    td = to_tensordict(collect("CartPole-v1", 30, Policy(agent)))
    actor = ProbabilisticActor(
        TensorDictModule(logits, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(nn.Linear(4, 1), ["observation"], ["state_value"])
    GAE(gamma=0.9, lmbda=0.8, value_network=critic)(td)
    losses = ClipPPOLoss(actor, critic)(td)
    assert torch.isclose(losses["loss_objective"], -td["advantage"].mean())


def test_dqn_bootstraps_all_but_terminated_rows():
    data, network = collect("CartPole-v1", 25), nn.Linear(4, 2)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99))
    buffer.extend(to_tensordict(data))
    sample = buffer.sample(200)
    loss = DQNLoss(QValueActor(network, action_space="categorical"), action_space="categorical")
    SoftUpdate(loss, eps=0.5)
    picked = data[sample["collector", "row"].numpy()]
    now, after = (
        network(obs).detach().numpy() for obs in to_tensors((picked.obs, picked.next_obs))
    )
    errors = picked.reward + 0.99 * ~picked.terminated * after.max(1) - now[:, 0]
    assert picked.terminated.any()
    assert loss(sample)["loss"].item() == pytest.approx(np.mean(errors**2), rel=1e-4)


@pytest.mark.parametrize("key", [{"traj_key": ("collector", "traj_ids")}, {"end_key": None}])
def test_slices_stay_within_a_life(key):
    sampler = SliceSampler(slice_len=3, **key)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(999), sampler=sampler)
    with rollout.Pool(Churn, 3, num_workers=0, seed=0) as pool:
        for _ in range(5):
            buffer.extend(to_tensordict(rollout.Collector(pool, zeros).collect(steps=6)))
    slices = buffer.sample(300).reshape(100, 3)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])


def test_nested_ragged_and_text_columns():
    data = nested_rollout()
    width = int(max(data.obs["units"].lengths.max(), data.next_obs["units"].lengths.max()))
    td = to_tensordict(data)
    for entry, obs in ((td, data.obs), (td["next"], data.next_obs)):
        assert entry["units", "mask"].shape == (len(data), width)
        for at, row in enumerate(td["collector", "row"].tolist()):
            units = entry[at]["units"]
            assert units["values", "hp"][units["mask"]].tolist() == obs["units"][row]["hp"].tolist()
            assert entry[at]["name"] == obs["name"][row]
            assert entry[at]["a.b", "0"] == obs["a.b"][0][row]
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99))
    for part in (data[:2], data[2:]):
        buffer.extend(to_tensordict(part, max_items=99))
    assert buffer.sample(5)["next", "graph", "nodes", "values"].shape == (5, 99, 3)
    assert to_tensordict(data[:0]).shape == (0,)
    with pytest.raises(Misfit, match="max_items=1"):
        to_tensordict(data, max_items=1)


def test_global_states_go_with_their_rows_and_through_map_obs():
    class Watched(Churn):
        state_space = Churn.box

        def state(self):
            return np.full(3, float(self.clock))

    data = collect(Watched, 6, global_state=True).map_obs(np.negative)
    td = to_tensordict(data)
    for entry in (td, td["next"]):
        assert torch.equal(entry["global_state"][:, 0], -entry["observation"][:, 0])


def test_infos_vector_rewards_edits_and_misuse():
    with rollout.Pool(partial(Counter, 3), 1, num_workers=0) as pool:
        data = rollout.Collector(pool, zeros, info_keys=["count"]).collect(steps=4)
    data.reward = data.reward[:, None] * [1, 2]
    data.next_obs *= 2
    after = to_tensordict(data)["next"]
    assert after["reward"].tolist() == [[1, 2]] * 4
    assert after["count"].tolist() == after["step_count"][:, 0].tolist() == [1, 2, 3, 1]
    assert after["observation"][:, 0].tolist() == [2, 4, 6, 2]
    assert after["truncated"][:, 0].tolist() == [False, False, False, True]
    data.extras["action"] = data.action
    with pytest.raises(Misfit, match="'action' twice"):
        to_tensordict(data)
    with pytest.raises(TypeError, match="each role"):
        to_tensordict({"prey": data})
