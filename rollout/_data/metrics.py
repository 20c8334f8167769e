"""Sums up the metrics that envs report in their infos."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

# The abstract classes come last, since they are slow to ask.
_TABLES = (dict, Mapping)
_NUMBERS = (float, int, np.floating, np.integer, np.bool_, Real)


class Metric(NamedTuple):
    """The `count`, `sum`, `min` and `max` of the values reported under one name."""

    count: int  # type: ignore[assignment]
    sum: float
    min: float
    max: float


def merged(reports: Iterable[Any]) -> dict[str, Metric]:
    """Each report maps names to numbers or to (count, sum, min, max). All else is passed over."""
    parts = defaultdict(list)
    for report in reports:
        if report is not None and isinstance(report, _TABLES):
            for name, value in report.items():
                if isinstance(value, tuple):
                    if len(value) == 4:
                        parts[name].append(value)
                elif isinstance(value, _NUMBERS):
                    parts[name].append((1, value, value, value))
    return {name: _metric(*zip(*each, strict=True)) for name, each in parts.items()}


def _metric(counts: Any, sums: Any, least: Any, most: Any) -> Metric:
    # Starting from an infinity, `min` and `max` pass over a NaN.
    return Metric(
        sum(map(int, counts)),
        sum(map(float, sums)),
        min(math.inf, *map(float, least)),
        max(-math.inf, *map(float, most)),
    )
