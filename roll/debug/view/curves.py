"""Sorts a run's metrics into charts, and the charts into sections."""

import math
import re
from collections import defaultdict
from itertools import pairwise
from typing import Any

_BUCKETS = 300  # about a chart's width in pixels
_KEY = ["reward", "success", "policy/entropy", "policy/grad_norm", "policy/step_kl"]
_BOTH_SPLITS = re.compile(r"(?P<line>train|eval)/(?P<chart>reward|success)")
_FAMILY = re.compile(r"(?P<chart>layers/[^/]+|critic/first_state)/(?P<line>.+)")


def curves(metrics: list[dict[str, Any]]) -> dict[str, Any]:
    series: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for row in metrics:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                steps, values = series[name]
                steps.append(row["step"])
                values.append(value)
    lines: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for name in sorted(series, key=_order):
        shared = _BOTH_SPLITS.fullmatch(name) or _FAMILY.fullmatch(name)
        title, label = (shared["chart"], shared["line"]) if shared else (name, "")
        lines[title].append({"label": label, **_points(*series[name])})
    charts = {
        title: {"title": title, "log": title.startswith("layers/"), "lines": own}
        for title, own in lines.items()
    }
    first = [*_KEY, *(title for title in charts if title.startswith("critic/"))]
    key = [charts.pop(title) for title in first if title in charts]
    sections = defaultdict(list)
    for title, chart in charts.items():
        sections[title.partition("/")[0]].append(chart)
    return {
        "key": key,
        "sections": list(sections.items()),
        "thinned": any(len(steps) > 2 * _BUCKETS for steps, _ in series.values()),
    }


def _order(name: str) -> tuple[bool, str]:
    """Training comes first, and layer 99 before layer 100."""
    return not name.startswith("train/"), re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _points(steps: list[int], values: list[float]) -> dict[str, Any]:
    """A long line keeps its ends and the extremes of each stretch, so that no spike is lost."""
    kept = set(range(len(steps)))
    if len(steps) > 2 * _BUCKETS:
        kept = {0, len(steps) - 1}
        for start, end in pairwise(len(steps) * n // _BUCKETS for n in range(_BUCKETS + 1)):
            kept |= {pick(range(start, end), key=values.__getitem__) for pick in (min, max)}
    return {
        "steps": [steps[index] for index in sorted(kept)],
        "values": [float(f"{values[index]:.6g}") for index in sorted(kept)],
    }
