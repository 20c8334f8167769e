"""Benchmarks. `bench/run` sets up an environment and starts the comparison."""
