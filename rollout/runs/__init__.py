"""The loop that a config describes, and its tuning; see docs/command-line.md.

It runs in the caller, and Ray's actors build their pools with it. Workers import `factories` alone.
"""
