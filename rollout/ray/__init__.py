"""Collects on a Ray cluster, with a `Pool` and a `Collector` per actor; see docs/cluster.md."""

from rollout.ray.collector import Collector

__all__ = ["Collector"]
