"""Builds envs and steps them, through their drivers.

It runs in a worker, or with `num_workers=0` in the caller.
"""
