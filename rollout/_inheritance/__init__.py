"""What the script has set up, on its way to workers.

Each module has a half that exports in the caller, and one that installs in a worker.
"""
