"""Collects on a Ray cluster, with a `Pool` and a `Collector` per actor; see docs/cluster.md."""

from rollout.ray.fronts import Collector, from_config

__all__ = ["Collector", "from_config"]
