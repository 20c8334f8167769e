"""Says what a cluster lacks when it has no room for an actor."""

from collections.abc import Mapping
from typing import Any

import ray


def shortage(options: Mapping[str, Any]) -> str:
    needs = _needs(options)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    free = ray.available_resources()
    short = []
    for name, amount in needs.items():
        most = max((node.get(name, 0) for node in nodes), default=0)
        if amount > most:
            short.append(f"{_words(name, amount)} on one node, and no node has more than {most:g}")
        elif amount > free.get(name, 0):
            short.append(f"{_words(name, amount)}, and the cluster has {free.get(name, 0):g} free")
    if short:
        return "it needs " + "; it needs ".join(short)
    wanted = " and ".join(_words(name, amount) for name, amount in needs.items()) or "nothing"
    return (
        f"it needs {wanted} on one node. The cluster has that much free in all, so it is spread "
        "over nodes, or the actor waits for its runtime_env or a scheduling option"
    )


def _needs(options: Mapping[str, Any]) -> dict[str, float]:
    """By Ray's names for the resources."""
    needs = {
        "CPU": options.get("num_cpus"),
        "GPU": options.get("num_gpus"),
        "memory": options.get("memory"),
        **(options.get("resources") or {}),
    }
    if accelerator := options.get("accelerator_type"):
        needs[f"accelerator_type:{accelerator}"] = 0.001  # what Ray asks for
    return {name: amount for name, amount in needs.items() if amount}


def _words(name: str, amount: float) -> str:
    if name in ("CPU", "GPU"):
        return f"{amount:g} {name}{'' if amount == 1 else 's'}"
    return f"{amount:,.0f} bytes of memory" if name == "memory" else f"{amount:g} of {name!r}"
