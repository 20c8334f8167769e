"""Turns values, and the rows of spaces, into bytes and back.

It runs in the caller and in workers.
"""
