"""`Pool`, and all that is rare: starting, watching, replacing and ending workers.

It runs in the caller.
"""
