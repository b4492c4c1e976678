"""Describes runs for the top of the `roll view` page: facts, findings, config differences."""

import json
from typing import Any

from roll.debug.bottleneck import describe_bottleneck
from roll.debug.doctor import diagnose, examine
from roll.debug.history import History
from roll.debug.recorded_run import RecordedRun
from roll.debug.view.curves import curves, non_finite_steps
from roll.debug.view.index import DAMAGE, Json
from roll.errors import ConfigError
from roll.storage.run_dir import public_config
from roll.utils.nested import flatten


def overview(runs: list[RecordedRun], metric: str = "") -> Json:
    """Returns all of the page's data but the episodes. `metric` selects charts by their title."""
    return {
        "runs": [_describe(run) | {"name": n} for run, n in zip(runs, _names(runs), strict=True)],
        "differences": _differences(runs),
        "curves": curves(runs, metric),
    }


def _describe(run: RecordedRun) -> Json:
    config = run.config
    reached = run.metrics[-1]["step"] if run.metrics else 0
    trains = reached > 0 or run.files.exists("run.json")  # `roll rollout` writes no run.json
    is_sft = any("sft/loss" in row for row in run.metrics)
    algo = "SFT" if is_sft else f"{config.algo.estimator}, {config.algo.loss} loss"
    history = History(config, run.metrics, is_over=reached >= config.max_steps)
    try:
        findings = examine(run)
    except (ConfigError, OSError, *DAMAGE):  # an episode file is damaged, or was just deleted
        findings = [*diagnose(history).values()]
    speed = describe_bottleneck(history)
    return {
        "title": config.exp_name,
        "model": config.model.path,
        "training": trains and {"algo": algo, "step": reached, "maxSteps": config.max_steps},
        "hasData": bool(run.metrics or findings),
        "findings": [finding._asdict() for finding in findings],
        "speed": speed not in dict(findings).values() and speed,
        "nonFinite": [(step, names[:5]) for step, names in non_finite_steps(run.metrics).items()],
    }


def _names(runs: list[RecordedRun]) -> list[str]:
    """Returns the shortest ends of the runs' paths that tell the runs apart."""
    paths = [run.files.url.split("/") for run in runs]
    for length in range(1, max(map(len, paths)) + 1):
        names = ["/".join(path[-length:]) for path in paths]
        if len(set(names)) == len({run.files.url for run in runs}):
            break
    return names


def _differences(runs: list[RecordedRun]) -> list[list[str]]:
    """Returns a row for each config key on which the runs differ: the key, then each value."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    configs = [dict(flatten(public_config(run.config))) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "output_dir")
    rows = [[key, *(text(config.get(key, "(not set)")) for config in configs)] for key in keys]
    return [row for row in rows if len(set(row[1:])) > 1]
