"""Every system call, /proc read and signal. It knows nothing of envs.

It runs in every process: the caller, the fork server, the reapers and the workers.
"""
