"""Sets a run up around the pipeline, and takes it down again."""

import asyncio
import gc
import logging
import os
from contextlib import ExitStack, closing
from pathlib import Path

from roll.cluster.environment import environment, unless_set
from roll.cluster.places import find_places, open_cluster
from roll.cluster.private_ray import HOMES
from roll.config.schema import Config
from roll.envs.checks import check_envs, warn_of_overlap
from roll.envs.loops import outside_loop
from roll.errors import ConfigError
from roll.model.files import fetch_model
from roll.parts import Parts
from roll.pipeline import Pipeline
from roll.preflight import check_sampler, check_trainer, decide, fit_context, without_trainer
from roll.rollout.collector import Collector
from roll.run.display import Display
from roll.run.folder import check_unused, create_run_folder, logging_to
from roll.run.metrics import Trackers

log = logging.getLogger(__name__)

_DEFAULT_ENVS = {
    # torch's threads spin while they wait, which on shared cores slows a run many times over.
    "GOMP_SPINCOUNT": "5000",
    # Actors reuse the memory of freed tensors, and don't fault it in again at every step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use the interpreter that Ray runs on
}


def train(config: Config) -> str:
    """Runs the training that `config` describes, and returns the run folder."""
    if not config.sampler.has_weights:
        raise ConfigError(
            f"sampler.backend: {config.sampler.backend} can't be trained: its replies aren't "
            "from the model's weights. Use it with `roll rollout`, or choose torch or vllm."
        )
    display = Display(config.max_steps)
    folder = _run(config, display, trains=True)
    display.finish(folder / "model")
    return str(folder)


def evaluate(config: Config) -> str:
    """Plays the evaluation episodes once, with no trainer, and returns the run folder."""
    if not any(env.eval_episodes for env in config.envs.values()):
        raise ConfigError("every env has eval_episodes: 0, so there is nothing to play")
    return str(_run(config, Display(0), trains=False))


def _run(config: Config, display: Display, trains: bool) -> Path:
    variables = unless_set(_DEFAULT_ENVS)
    if not config.placement.ray_address:  # a private Ray starts with another home
        variables |= {name: os.path.expanduser("~") for name in HOMES}
    variables |= config.system_envs
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(environment(variables))
        enter(logging_to(display, config, "%(message)s"))
        folder = check_unused(config)
        check_envs(config.envs, config.sampler.backend == "random")
        check_sampler(config)
        if trains:
            check_trainer(config)
        if trains and config.eval.every:
            warn_of_overlap(config.envs)
        model_dir = ""  # a server has its own
        if config.sampler.backend != "openai":
            model_dir = fetch_model(config.model.path, config.sampler.has_weights)
        if trains and config.checkpoint:
            log.warning("checkpoint has no effect: this version saves only the final model")

        gpus = enter(open_cluster(config, variables))
        config = decide(config, gpus)
        config = fit_context(config, model_dir) if model_dir else config
        placed = config if trains else without_trainer(config)
        variables["DS_ACCELERATOR"] = config.device  # read on import, which transformers may cause
        enter(environment(variables))
        log.info("%s. The run folder is %s", _describe(placed), folder)
        enter(outside_loop())  # a notebook has one running
        runner = enter(asyncio.Runner(loop_factory=asyncio.new_event_loop))
        parts = Parts(placed, runner.run(find_places(placed, variables)))
        stack.callback(_stop, runner.get_loop(), parts)
        runner.run(parts.build(model_dir, folder))
        gc.freeze()  # else each full collection walks all that the driver has imported
        stack.callback(gc.unfreeze)

        create_run_folder(folder, config)  # only now, so that a failed start doesn't use it up
        log_file = logging.FileHandler(folder / "log.txt", encoding="utf-8", errors="replace")
        enter(logging_to(log_file, config, "%(asctime)s %(levelname)s %(message)s"))
        trackers = enter(closing(Trackers(folder, config)))
        pipeline = Pipeline(
            config=config,
            collector=Collector(config, parts.env_workers, parts.samplers),
            samplers=parts.samplers,
            trainers=parts.trainers,
            store=parts.store,
            reporters=[trackers.write, display.show],
        )
        runner.run(pipeline.run() if trains else pipeline.only_evaluate())
    return folder


def _describe(config: Config) -> str:
    sampler, trainer = config.sampler, config.trainer
    if not trainer.workers:
        return f"Playing with {config.model.path} (sampler: {sampler.backend})"
    return (
        f"Training {config.model.path} on {config.device} in {config.model.dtype} "
        f"(samplers: {sampler.workers} {sampler.backend}; "
        f"trainers: {trainer.workers} {trainer.backend}{'; they take turns' * config.takes_turns})"
    )


def _stop(loop: asyncio.AbstractEventLoop, parts: Parts) -> None:
    for task in asyncio.all_tasks(loop):  # an interrupt leaves them ready to go on
        task.cancel()
    loop.run_until_complete(parts.close())
