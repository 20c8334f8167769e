import numpy as np
import torch
from torch import nn

from rollout import Batch
from rollout._tree import leaves
from rollout.onnx.trees import flatten
from rollout.torch import Policy


class Net(nn.Module):
    """`function(self, obs)` is its `forward`, and `parts` are its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, obs, **keywords):
        return self.function(self, obs, **keywords)


def batch_of(obs, **columns):
    return Batch.of(env_id=np.arange(len(leaves(obs)[0])), obs=obs, **columns)


def normal_batch(rows, shape=(4,), seed=0):
    return batch_of(np.random.default_rng(seed).normal(size=(rows, *shape)).astype(np.float32))


def assert_close(found, expected):
    assert type(found) is type(expected)
    found, expected = flatten(found), flatten(expected)
    assert found.keys() == expected.keys()
    for path, leaf in expected.items():
        np.testing.assert_allclose(found[path], leaf, 1e-4, 1e-5, err_msg=str(path), strict=True)


class Pair:
    """A compiled policy and its oracle, the eager one."""

    def __init__(self, module, *arguments, **options):
        self.compiled = Policy(module, *arguments, compile=True, **options)
        self.eager = Policy(module, *arguments, **options)
        self.compiled._eager = None  # it may not fall back

    def check(self, batch, seed=0):
        torch.manual_seed(seed)
        found = self.compiled(batch)
        torch.manual_seed(seed)
        assert_close(found, self.eager(batch))
        return found

    def check_sizes(self, shape=(4,), sizes=(3, 1, 4, 3)):
        for seed, rows in enumerate(sizes):
            self.check(normal_batch(rows, shape, seed), seed)
