"""What rollout's own parts and features cost, in time and memory."""
