"""An `nn.Module` as a policy; see docs/torch.md. It runs where the policy does."""

from rollout.torch.policy import Policy, to_numpy, to_tensors

__all__ = ["Policy", "to_numpy", "to_tensors"]
