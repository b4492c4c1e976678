"""Starts a run: checks the config, locks the run folder, starts the workers, and cleans up."""

import asyncio
import gc
import logging
import os
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from roll.cluster.placement import create_workers, open_cluster
from roll.cluster.ray.private import HOME_VARIABLES
from roll.cluster.report import report_placement
from roll.config.resuming import log_changes
from roll.config.schema import Config
from roll.debug.doctor import LiveDoctor
from roll.driver.checkpointer import Checkpointer, best_score
from roll.driver.initial_model import with_model
from roll.driver.preflight import fit_context, resolve_config
from roll.driver.rank_files import RankFiles
from roll.driver.rl import RLPipeline
from roll.driver.start import plan_start
from roll.driver.store import StoreClient
from roll.driver.workers import Workers
from roll.envs.checks import warn_of_train_eval_overlap
from roll.errors import ConfigError, Stopped, summary_of
from roll.monitor.display import Display
from roll.monitor.forwarder import LogForwarder
from roll.monitor.log import logging_to
from roll.monitor.metrics import MetricsAggregator
from roll.monitor.trackers.writer import Trackers, read_metrics
from roll.rollout.manager import RolloutManager
from roll.storage.checkpoints import Checkpoints
from roll.storage.files import Files
from roll.storage.lock import locked
from roll.storage.run_dir import mark_as_run, write_config
from roll.types import Metrics
from roll.utils import process_state
from roll.utils.aio import outside_loop
from roll.utils.environment import environment, unless_set
from roll.utils.stopping import StopRequest, stop_signals

log = logging.getLogger(__name__)

_DEFAULT_VARIABLES = {
    # Limits how long torch's idle threads busy-wait. On shared cores, that slows a run many times.
    "GOMP_SPINCOUNT": "5000",
    "RAY_DEDUP_LOGS": "0",  # otherwise Ray hides a log line that repeats another worker's
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use the interpreter that Ray runs on
}
_DEBUG_VARIABLES = ("ROLL_LOG_LEVEL", "RAY_PROFILING", "RAY_DEBUG", "PYTHONBREAKPOINT")


def train(config: Config) -> str:
    """Runs the training that `config` describes, or continues it, and returns the run folder."""
    return Launch(config).run()


def environment_variables(config: Config) -> dict[str, str]:
    """Returns the environment variables to set in the driver and in every worker."""
    variables = unless_set(_DEFAULT_VARIABLES)
    variables |= {name: os.environ[name] for name in _DEBUG_VARIABLES if os.environ.get(name)}
    # A Ray that roll starts has a temporary home folder, but its workers need the user's.
    if not config.placement.ray_address:
        variables |= {name: os.path.expanduser("~") for name in HOME_VARIABLES}
    return variables | config.system_envs


@dataclass
class Launch:
    """Sets up everything that `RLPipeline` needs, runs the pipeline, and shuts everything down."""

    pipeline_class: ClassVar[type[RLPipeline]] = RLPipeline
    command: ClassVar[str] = "train"  # or "sft", or "rollout" for a run without a trainer

    config: Config
    # Given the run folder, returns the end of the message "To continue, ...".
    resume_hint: Callable[[str], str] = "run again with output_dir={}".format
    # Only a sweep's trials set the remaining fields.
    gpus: int | None = None  # the cluster's GPU count, if the sweep has already connected to Ray
    should_stop: Callable[[], bool] = bool  # returns True once the run should save and stop
    # Extra callbacks, each called with every step's number and metrics.
    reporters: list[Callable[[int, Metrics], None]] = field(default_factory=list)

    def run(self) -> str:
        """Runs to the end and returns the run folder. Raises Stopped if the user stops the run."""
        self._variables = environment_variables(self.config)
        self._display = Display(self._steps_to_show())
        self._saved_error_rate = 0.0
        self._assembled_model: str | None = None  # the folder that stands for `model.path`, if any
        self._stop_request = StopRequest(self.should_stop)
        with _CleanUp() as self._stack:
            enter = self._stack.enter_context
            enter(environment(self._variables))
            enter(logging_to(self._display, self.config))
            enter(process_state.restored_afterwards())
            self._files = Files(self.config.output_dir, self.config.stall_timeout)
            self._check_lock = enter(locked(self._files, self.config.checkpoint.lease))
            self._forwarder = enter(closing(LogForwarder()))
            enter(logging_to(self._forwarder.log_file, self.config))
            model_dir, saved_step = self._prepare()
            enter(outside_loop())  # a notebook already has a running event loop
            self._runner = enter(asyncio.Runner(loop_factory=asyncio.new_event_loop))
            workers = self._start_workers(model_dir)
            # This writes to the run folder, so it comes last: a failed start must change no file.
            pipeline = self._create_pipeline(workers, saved_step)
            is_finished = self._run_pipeline(pipeline)
        if not is_finished:
            raise Stopped(f"Stopped, with step {pipeline.step} saved. {self._how_to_continue()}")
        if self._trains:
            self._display.finish(f"{self._files.url}/model")
        return self._files.url

    @property
    def _trains(self) -> bool:
        return self.command != "rollout"

    def _steps_to_show(self) -> int:
        return self.config.max_steps

    def _how_to_continue(self) -> str:
        return f"To continue, {self.resume_hint(self._files.url)}"

    def _run_pipeline(self, pipeline: RLPipeline) -> bool:
        """Returns whether the run has finished, rather than been stopped."""
        log.info("%s", self._how_to_continue())
        try:
            with stop_signals(self._stop_request.ask):
                return self._runner.run(pipeline.run())
        except Exception as error:
            if step := pipeline.checkpointer.saved:
                error.add_note(f"Step {step} is saved. {self._how_to_continue()}")
            raise

    def _prepare(self) -> tuple[str, int | None]:
        """Checks and completes the config, and copies in what the run needs from other runs.

        Returns the model's folder, and the step of the checkpoint to resume from (None if there is
        no checkpoint).
        """
        start = plan_start(self.config, self._files, self.command)
        config, saved_step = start.config, start.first_step()
        self._saved_error_rate = (start.previous or config).rollout.max_error_rate
        _check_max_steps(config, saved_step, is_new_branch=bool(start.source))
        if config.eval.every:
            warn_of_train_eval_overlap(config.envs)
        self._resolve(config, start.model_dir)
        if start.previous:
            log_changes(self.config, start.previous)
        else:
            self._stack.callback(start.undo_if_not_started)
        self._assembled_model = start.prepare_folder(self.config)
        return self._assembled_model or start.model_dir, saved_step

    def _resolve(self, config: Config, model_dir: str) -> None:
        """Starts or joins Ray if needed, and sets `self.config`, with every `auto` resolved."""
        enter = self._stack.enter_context
        gpus = enter(open_cluster(config, self._variables)) if self.gpus is None else self.gpus
        config = resolve_config(config, gpus)
        self.config = fit_context(config, model_dir) if model_dir else config
        self._variables["DS_ACCELERATOR"] = config.device  # transformers may import DeepSpeed
        enter(environment(self._variables))

    def _running_config(self) -> Config:
        """Returns the config for the workers and the pipeline. config.yaml gets `self.config`."""
        return self.config

    def _start_workers(self, model_dir: str) -> Workers:
        config = self._running_config()
        log.info("%s. The run folder is %s", _describe(config), self._files.url)
        config = with_model(config, path=self._assembled_model or config.model.path)
        in_trial = self.gpus is not None
        clients = self._runner.run(create_workers(config, self._variables, in_trial))
        workers = Workers(config, clients, self._forwarder)
        self._stack.callback(_stop_workers, self._runner.get_loop(), workers, self._forwarder)
        self._runner.run(report_placement(config, model_dir, clients))
        self._runner.run(workers.build(model_dir, self._files.url))
        gc.freeze()  # otherwise each full garbage collection walks every imported module
        self._stack.callback(gc.unfreeze)
        return workers

    def _create_pipeline(self, workers: Workers, saved_step: int | None) -> RLPipeline:
        """Writes the config, rewinds the run folder to `saved_step`, and builds the pipeline."""
        config, files = self._running_config(), self._files
        rank_files = RankFiles(workers.trainer, files)
        saved_step = self._runner.run(rank_files.read_last_intact(workers.store, saved_step))
        if self._trains:
            mark_as_run(files, self.command)
        write_config(files, self.config)
        Checkpoints(files).rewind(saved_step, config.rollout.lag)
        self._forwarder.open(config, files)
        past_metrics = read_metrics(files)
        if saved_step is not None:
            log.info("Continuing from step %d", saved_step)
            self._display.resume(past_metrics)
        trackers = Trackers(files, self.config)
        self._stack.push(partial(self._close_trackers, trackers))
        reporters = [trackers.write, self._display.show, LiveDoctor(config, past_metrics).report]
        trainer = workers.trainer
        rollout = RolloutManager(
            config=config,
            samplers=workers.samplers,
            env_workers=workers.env_workers,
            trainer=trainer,
            rebuild=workers.rebuild,
            stop=self._stop_request,
        )
        store = StoreClient(
            worker=workers.store,
            folder=files.url,
            stall_timeout=config.stall_timeout,
            check_lock=self._check_lock,
        )
        checkpointer = Checkpointer(
            config=config,
            trainer=trainer,
            rollout=rollout,
            store=store,
            rank_files=rank_files,
            saved=saved_step,
            saved_error_rate=self._saved_error_rate,
            best=best_score(config.checkpoint, past_metrics, Checkpoints(files).steps()),
        )
        reporters += [checkpointer.note_metrics] * self._trains
        return self.pipeline_class(
            config=config,
            rollout=rollout,
            trainer=trainer,
            store=store,
            checkpointer=checkpointer,
            aggregator=MetricsAggregator(past_metrics),
            reporters=[*reporters, self._forwarder.publish, *self.reporters],
            step=saved_step or 0,
        )

    def _close_trackers(self, trackers: Trackers, _: object, error: object, __: object) -> None:
        """Closes the trackers when the run ends, and marks the run as failed if an error ended it.

        The error is written only to the log file, since the caller shows it in the terminal.
        """
        failure = error if isinstance(error, Exception) and not isinstance(error, BdbQuit) else None
        if failure:
            self._forwarder.log_file.write_failure(failure)
        trackers.close(failed=bool(failure))


class _CleanUp(ExitStack):
    """An ExitStack that never lets a failure in cleaning up hide the error that ended the run."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        try:
            return super().__exit__(kind, error, traceback)
        except Exception as failure:
            if error is None or failure is error:
                raise
            error.add_note(f"Cleaning up failed too: {summary_of(failure)}")


def _check_max_steps(config: Config, saved_step: int | None, is_new_branch: bool) -> None:
    if saved_step and saved_step > config.max_steps:
        raise ConfigError(
            f"max_steps is {config.max_steps}, and the run is at step {saved_step} already"
        )
    if is_new_branch and saved_step == config.max_steps:
        log.warning(
            "resume_from is at step %d, so raise max_steps to train any further", saved_step
        )
    length = config.trainer.schedule_steps
    if config.trainer.schedule != "constant" and length and length < config.max_steps:
        log.warning(
            "trainer.schedule ends at step %d, so later steps have a learning rate of 0",
            length,
        )


def _describe(config: Config) -> str:
    sampler, trainer = config.sampler, config.trainer
    if not trainer.workers:
        return f"Playing with {config.model.path} (sampler: {sampler.backend})"
    sharing = "; they take turns on the same GPUs" if config.colocated else ""
    samplers = f"samplers: {sampler.workers} {sampler.backend}; " if sampler.workers else ""
    return (
        f"Training {config.model.path} on {config.device} in {config.model.dtype} "
        f"({samplers}trainers: {trainer.workers} {trainer.backend}{sharing})"
    )


def _stop_workers(
    loop: asyncio.AbstractEventLoop, workers: Workers, forwarder: LogForwarder
) -> None:
    # Otherwise asyncio logs the KeyboardInterrupt of the task that Ctrl-C interrupted.
    loop.set_exception_handler(lambda *_: None)
    # After Ctrl-C the pipeline's tasks are still pending, and would resume when the loop runs.
    for task in asyncio.all_tasks(loop) - set(forwarder.tasks):
        task.cancel()
    loop.run_until_complete(workers.close())
