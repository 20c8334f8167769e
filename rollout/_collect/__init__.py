"""`Collector`: runs policies on a pool, and stores what happens as a `Rollout`.

It runs in the caller.
"""
