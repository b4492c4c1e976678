"""Implements `roll sweep`, which trains one run (a trial) for each point of a search space."""

import csv
import io
import json
import logging
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from roll.cluster.placement import open_cluster
from roll.config.loading import load_with_settings
from roll.config.schema import Config, SweepConfig
from roll.config.secrets import Redactor
from roll.config.space import MAX_TRIALS, count_trials, list_trials
from roll.driver.launch import Launch, environment_variables
from roll.driver.preflight import resolve_config
from roll.driver.start import plan_start
from roll.errors import ConfigError, RunError, Stopped, suggest
from roll.monitor.display import Display
from roll.monitor.log import logging_to
from roll.monitor.trackers.writer import read_metrics
from roll.storage.files import Files
from roll.storage.lock import locked
from roll.storage.run_dir import check_unused
from roll.utils.environment import environment
from roll.utils.stopping import stop_signals

log = logging.getLogger(__name__)


def sweep(
    base: Config, config_name: str, overrides: list[str], resume_hint: Callable[[str], str]
) -> None:
    """Runs or continues every trial, then prints the results and writes them to results.csv.

    Each trial has its own run folder inside `base.output_dir`. Its config is loaded from
    `config_name` with `overrides` and the trial's own values. Given the sweep's folder,
    `resume_hint` returns the end of the message "To continue, ...".
    """
    if not (base.sweep and base.sweep.space):
        raise ConfigError("roll sweep needs sweep.space, such as {trainer.lr: [1e-5, 3e-5]}")
    sweep_config, variables = base.sweep, environment_variables(base)
    if (count := count_trials(sweep_config.space, sweep_config.samples)) > MAX_TRIALS:
        raise ConfigError(f"sweep.space gives {count} trials, and the limit is {MAX_TRIALS}")
    points = list_trials(sweep_config.space, sweep_config.samples, base.seed)
    settings = {f"trial-{number:03d}": point for number, point in enumerate(points)}
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(environment(variables))
        enter(logging_to(Display(0), base))
        files = Files(base.output_dir)
        enter(locked(files, base.checkpoint.lease))
        check_unused(files)
        earlier_ends = _read_ends(files)
        checked = {}
        for trial, point in settings.items():
            fixed_settings = {"exp_name": base.exp_name, "output_dir": f"{files.url}/{trial}"}
            checked[trial] = _load_trial_config(
                trial, config_name, overrides, fixed_settings | point
            )
        gpus = enter(open_cluster(base, variables, for_sweep=True))
        configs = {trial: resolve_config(config, gpus) for trial, config in checked.items()}
        how_to_continue = f"To continue, {resume_hint(files.url)}"
        log.info("A sweep of %d trials in %s. %s", count, files.url, how_to_continue)

        finished = _finished_trials(earlier_ends, configs)
        # How each trial ended: "done", "stopped early", "interrupted" or "failed: ...".
        ends: dict[str, str] = {}

        def record_ends(new_ends: dict[str, str]) -> None:
            ends.update(new_ends | finished)
            files.write("sweep.json", json.dumps({"ends": ends}, indent=1).encode())

        def on_trial_end(trial: str, end: str) -> None:
            record_ends({trial: Redactor(configs[trial].model_dump())(end)})
            log.info("%s: %s", trial, ends[trial])

        record_ends({})
        stop_file = Path(enter(tempfile.TemporaryDirectory(prefix="roll-sweep-")), "stop")
        train = _TrialRunner(
            configs, sweep_config, gpus, stop_file, finished, resume_hint(files.url)
        ).train
        from roll.cluster.ray.tune import run_trials

        with stop_signals(stop_file.touch):
            run_trials(configs, sweep_config, variables, train, on_trial_end)
        rows = _results(settings, configs, ends, sweep_config)
        print(f"\n{tabulate(rows, 'keys', disable_numparse=True)}")
        files.write("results.csv", _as_csv(rows))
    if "interrupted" in ends.values():
        raise Stopped(f"Stopped, with every trial saved. {how_to_continue}")
    if failed := [trial for trial, end in ends.items() if end.startswith("failed")]:
        raise RunError(f"{len(failed)} of {count} trials failed. {how_to_continue}")


def _load_trial_config(
    trial: str, config_name: str, overrides: list[str], settings: dict[str, Any]
) -> Config:
    """Returns a trial's checked config. A bad value stops the sweep here."""
    try:
        config = load_with_settings(config_name, overrides, settings)
        config = plan_start(config, Files(config.output_dir)).config
    except ConfigError as error:
        raise ConfigError(f"{trial}: {error}") from None
    assert config.sweep
    threads = config.threads or math.ceil(config.sweep.cpus)
    return config.model_copy(update={"threads": threads, "sweep": None})


def _read_ends(files: Files) -> dict[str, str]:
    """Returns how each trial ended when the sweep last ran in this folder, from sweep.json."""
    if not (files.exists("sweep.json") or files.exists("results.csv")):
        return {}
    try:
        return dict(json.loads(files.read("sweep.json"))["ends"])
    except (OSError, ValueError, LookupError, TypeError):
        raise ConfigError(
            f"output_dir: {files.url} holds a sweep.json or results.csv that isn't a sweep's. "
            "Choose another folder."
        ) from None


def _finished_trials(ends: dict[str, str], configs: dict[str, Config]) -> dict[str, str]:
    """Returns the entries of `ends` for the trials that a continued sweep must not train again.

    These trials reached `max_steps` or were stopped early, and their metrics files confirm that.
    """
    finished = {}
    for trial, config in configs.items():
        steps = len(read_metrics(Files(config.output_dir))) - 1
        end = "done" if steps == config.max_steps else "stopped early"
        if ends.get(trial) == end and steps >= 0:
            finished[trial] = ends[trial]
    return finished


@dataclass(frozen=True)
class _TrialRunner:
    """Trains one trial. Ray Tune pickles this object and sends it to each trial's process."""

    configs: dict[str, Config]
    sweep_config: SweepConfig
    gpus: int
    stop_file: Path  # the sweep creates this file to ask every trial to save and stop
    finished: dict[str, str]  # see `_finished_trials`
    resume_hint: str  # tells the user how to continue the whole sweep

    def train(self, trial: str, report: Callable[[dict[str, Any]], None]) -> str:
        """Trains the trial, passes its scores to Tune's `report`, and returns how it ended."""
        config, metric = self.configs[trial], self.sweep_config.metric
        last_reported = -1

        def report_score(step: int, metrics: dict[str, float], past: bool = False) -> None:
            nonlocal last_reported
            # The final step isn't reported, since Tune could then stop the trial before it saves.
            if metric in metrics and last_reported < step < config.max_steps:
                last_reported = step
                report({"step": step, "score": metrics[metric], "past": past})

        for metrics in read_metrics(Files(config.output_dir)):
            report_score(metrics["step"], metrics, past=True)
        if trial in self.finished:
            return self.finished[trial]
        if self.stop_file.exists():
            return "interrupted"
        try:
            Launch(
                config,
                resume_hint=lambda _: self.resume_hint,
                gpus=self.gpus,
                should_stop=self.stop_file.exists,
                reporters=[report_score],
            ).run()
        except Stopped:
            return "interrupted"
        except (ConfigError, RunError) as error:
            return f"failed: {error}"
        return "done"


def _results(
    settings: dict[str, dict[str, Any]],
    configs: dict[str, Config],
    ends: dict[str, str],
    sweep_config: SweepConfig,
) -> list[dict[str, Any]]:
    """Returns a table row for each trial, sorted by the metric's last value, best first."""
    rows, metric_names = [], set[str]()
    for trial, config in configs.items():
        lines = read_metrics(Files(config.output_dir))
        metric_names.update(*lines)
        scores = [line[sweep_config.metric] for line in lines if sweep_config.metric in line]
        rows.append(
            {
                "trial": trial,
                **Redactor(config.model_dump())(settings[trial]),
                sweep_config.metric: round(scores[-1], 6) if scores else None,
                "steps": lines[-1]["step"] if lines else 0,
                "end": ends.get(trial, "").partition(":")[0],
            }
        )
    if metric_names and sweep_config.metric not in metric_names:
        log.warning(
            "No trial has the metric %s. %s",
            sweep_config.metric,
            suggest(sweep_config.metric, metric_names),
        )
    sign = -1 if sweep_config.mode == "max" else 1
    return sorted(
        rows,
        key=lambda r: math.inf if r[sweep_config.metric] is None else sign * r[sweep_config.metric],
    )


def _as_csv(rows: list[dict[str, Any]]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
