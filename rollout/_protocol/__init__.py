"""What caller and worker agree on: records, messages and seeds.

It runs in both.
"""
