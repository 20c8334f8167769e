"""The hot path: sends commands, lands results, and decides when a batch is complete.

It runs in the caller.
"""
