"""An `nn.Module` as a policy; see docs/torch.md. It runs where the policy does."""

from rollout.torch.errors import CompileError
from rollout.torch.normalizer import Normalizer
from rollout.torch.policy import Policy, export
from rollout.torch.tensordicts import to_tensordict
from rollout.torch.tensors import to_numpy, to_tensors

__all__ = [
    "CompileError",
    "Normalizer",
    "Policy",
    "export",
    "to_numpy",
    "to_tensordict",
    "to_tensors",
]
