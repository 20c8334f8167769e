"""Every public name is in the API reference, which `make docs` builds from its docstring."""

import ast
import re

from tests import ROOT

ENTRIES = [
    name
    for page in ROOT.glob("docs/reference/*.md")
    for name in re.findall(r"^::: (\S+)$", page.read_text(), re.M)
]
# These modules have no `__all__`, and the manual names one class of each.
OTHERS = {
    "rollout.adapters.entity_gym.VecEnv",
    "rollout.adapters.gymnasium.VectorEnv",
    "rollout.adapters.mushroom.MultiprocessEnvironment",
    "rollout.drivers.gymnasium.GymnasiumDriver",
    "rollout.drivers.lists.ListsDriver",
    "rollout.drivers.rlgym.RLGymDriver",
}


def exported():
    """From the source, since importing would take every host library."""
    for file in (ROOT / "rollout").rglob("*.py"):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        listed = re.search(r"^__all__ = (\[.*?\])", file.read_text(), re.M | re.S)
        if listed and "._" not in module:
            yield from (f"{module}.{name}" for name in ast.literal_eval(listed[1]))


def test_the_reference_has_each_public_name_once():
    public = {*exported(), *OTHERS} - {"rollout.dataset.load"}  # that is `rollout.load`
    assert sorted(ENTRIES) == sorted(public)


def test_each_name_of_the_package_imports():
    names = {}
    exec("from rollout import *", names)
    assert names["Sequences"].__name__ == "Sequences"
