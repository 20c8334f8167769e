"""An ONNX file as a policy, without torch; see docs/torch.md. It runs where the policy does."""

from rollout.onnx.policy import Policy

__all__ = ["Policy"]
