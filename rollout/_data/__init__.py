"""What users get: batches, rollouts and the estimators over them.

It runs in the caller, and needs no pool.
"""
