"""TorchRL's actors as policies."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictSequential, set_interaction_type
from tensordict.nn import TensorDictModule as Keyed
from torch import nn
from torchrl import modules
from torchrl.data import Categorical

import rollout.onnx
from rollout._data.batch import Infos
from rollout.torch import Policy, export
from tests.torch.support import Pair, assert_close, batch_of, normal_batch


def gaussian_actor():
    network = nn.Sequential(nn.Linear(4, 4), NormalParamExtractor())
    return modules.ProbabilisticActor(
        Keyed(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )


def test_an_actor_samples_unless_told_otherwise(tmp_path):
    pair, batch = Pair(actor := gaussian_actor()), normal_batch(5)
    act = pair.check(batch)
    assert not np.allclose(act.action, pair.check(batch, seed=1).action)
    with torch.no_grad():
        choice = actor.get_dist(TensorDict({"observation": batch.obs}, [5]))
        expected = choice.log_prob(torch.from_numpy(act.action)).numpy()
    np.testing.assert_allclose(act.extras[actor.log_prob_key], expected, atol=1e-3)
    with set_interaction_type("deterministic"):
        assert_close(pair.check(batch).action, np.tanh(act.extras["loc"]))
        export(actor, tmp_path / "actor.onnx", spaces.Box(-9, 9, (4,)))
        assert_close(rollout.onnx.Policy(tmp_path / "actor.onnx")(batch), pair.eager(batch))


def test_dict_observations_and_infos_are_keys():
    actor = modules.ProbabilisticActor(
        Keyed(nn.Linear(4, 3), [("body", "x")], ["logits"]),
        {"logits": "logits", "mask": "action_mask"},
        distribution_class=modules.MaskedCategorical,
        return_log_prob=True,
    )
    infos = Infos.of({"action_mask": np.arange(3) == row} for row in range(3))
    batch = batch_of({"body": {"x": normal_batch(3).obs}}, infos=infos)
    assert Pair(actor, info_keys=["action_mask"]).check(batch).action.tolist() == [0, 1, 2]


def test_epsilon_greedy_follows_its_schedule():
    spec = Categorical(3)
    explorer = modules.EGreedyModule(spec, 1.0, 0.0, annealing_num_steps=2)
    values = modules.QValueActor(nn.Linear(4, 3), in_keys=["obs"], spec=spec)
    pair, batch = Pair(TensorDictSequential(values, explorer)), normal_batch(50)
    for is_greedy in (False, False, True):
        act = pair.check(batch)
        assert (act.action == act.extras["action_value"].argmax(1)).all() == is_greedy
        explorer.step()


@pytest.mark.parametrize("compile", [False, True])
def test_a_recurrent_actor_gets_its_state_back(compile):
    torch.manual_seed(1)  # some networks keep the pole up, and no episode ends
    memory = modules.LSTMModule(4, 3, in_key="observation", out_key="hidden")
    actor = TensorDictSequential(memory, Keyed(lambda h: h.argmax(1) % 2, ["hidden"], ["action"]))
    with rollout.Pool("CartPole-v1", 2, num_workers=0, seed=0) as pool:
        data = rollout.Collector(pool, Policy(actor, compile=compile)).collect(steps=30)
    assert len(data.episodes)
    for life in np.unique(data.life):
        rows = data.life == life
        expected = memory.lstm(torch.from_numpy(data.obs[rows])[None])[0][0].detach().numpy()
        assert_close(data.extras["hidden"][rows], expected)
        assert_close(data.extras["recurrent_state_h"][rows][1:, 0], expected[:-1])


def test_a_module_must_write_an_action():
    with pytest.raises(rollout.Misfit, match=r"write 'action', found out_keys \['y'\]"):
        Policy(Keyed(nn.Tanh(), ["x"], ["y"]))(normal_batch(2))
