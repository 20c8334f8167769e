"""A JAX function as a policy; see docs/recipes/jax.md. It runs where the policy does."""

from rollout.jax.policy import Policy

__all__ = ["Policy"]
