"""The loop that a config describes; see docs/command-line.md. Workers import `factories` alone."""
