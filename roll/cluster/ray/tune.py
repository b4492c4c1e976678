"""Runs a sweep's trials on Ray Tune.

Tune's own state is discarded afterwards, since each trial resumes from its own run folder.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import ASHAScheduler

from roll.cluster.layout import Bundle, WorkerSpec, check_fit, lay_out
from roll.cluster.ray.placement import cloud_storage_variables, node_resources
from roll.config.schema import Config, SweepConfig
from roll.utils import process_state
from roll.utils.environment import environment

# Takes {"step": ..., "score": ..., "past": ...}. "past" marks a score from before a resume.
Report = Callable[[dict[str, Any]], None]
Train = Callable[[str, Report], str]  # trains the named trial, and returns how the trial ended

_TUNE_VARIABLES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # this output would point users to Tune's temporary folder
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial's last report has no score
}


def run_trials(
    configs: dict[str, Config],
    sweep: SweepConfig,
    variables: dict[str, str],
    train: Train,
    on_trial_end: Callable[[str, str], None],
) -> None:
    """Calls `train` for each trial, in a Ray actor on this node, and returns when all have ended.

    As each trial ends, `on_trial_end` is called in this process with the trial's name and how it
    ended.
    """
    groups = {name: _bundles(config, sweep) for name, config in configs.items()}
    folder, path, variables = os.getcwd(), list(sys.path), cloud_storage_variables() | variables

    def trial(params: dict[str, str]) -> dict[str, str]:
        process_state.claim()
        os.chdir(folder)
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        os.environ.update(variables)
        return {"end": train(params["name"], tune.report)}

    class EndCallback(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            on_trial_end(trial.config["name"], trial.last_result.get("end", "stopped early"))

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            on_trial_end(
                trial.config["name"], f"failed: {str(trial.get_error()).strip().splitlines()[-1]}"
            )

    scheduler = None
    if early := sweep.early_stopping:
        longest = max(early.grace_steps, *(config.max_steps for config in configs.values()))
        scheduler = _Scheduler(
            "step", "score", sweep.mode, longest, early.grace_steps, early.reduction_factor
        )
    callbacks = [EndCallback(), JsonLoggerCallback()]  # Tune warns if it can't read its own results
    with (
        environment(_TUNE_VARIABLES),
        tempfile.TemporaryDirectory(prefix="roll-tune-") as scratch,
    ):
        tune.Tuner(
            tune.with_resources(
                trial, lambda params: tune.PlacementGroupFactory(groups[params["name"]])
            ),
            param_space={"name": tune.grid_search(list(configs))},
            tune_config=tune.TuneConfig(
                scheduler=scheduler,
                max_concurrent_trials=sweep.concurrent,
                trial_name_creator=lambda trial: trial.config["name"],
            ),
            run_config=tune.RunConfig(storage_path=scratch, callbacks=callbacks, verbose=0),
        ).fit()


class _Scheduler(ASHAScheduler):
    """Stops weak trials early with ASHA, but never for a score from before the sweep resumed."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        # ASHA must still record the past scores, since it compares other trials with them.
        decision = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if result.get("past") else decision


def _bundles(config: Config, sweep: SweepConfig) -> list[dict[str, float]]:
    """Returns one trial's placement group bundles: first its driver's, then its workers'.

    The trial's driver is pinned to this node, where the sweep's folder is.
    """
    gpus = 0
    if config.device == "cuda" and config.model_in_driver:
        gpus = 1 if config.placement.remote_eval else config.sampler.tensor_parallel
    resources = {"CPU": sweep.cpus, f"node:{ray.util.get_node_ip_address()}": 0.001}
    driver = Bundle([WorkerSpec(role="driver", resources=resources, gpus=range(gpus))])
    layout = {"driver": [driver]} | lay_out(config)
    check_fit(layout, node_resources())  # Tune would wait forever for a trial that can't fit
    return [bundle.resources for bundles in layout.values() for bundle in bundles]
