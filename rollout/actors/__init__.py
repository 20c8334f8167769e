"""Collects in actors, each with a `Pool`, a `Collector` and a policy; see docs/cluster.md.

`local` has actors that are processes of this machine. The rest serves `rollout.ray` too.
"""

from rollout.actors.local.collector import Collector

__all__ = ["Collector"]
