"""Sets a run up around the pipeline, and takes it down again."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from roll.cluster.environment import environment
from roll.cluster.handles import open_cluster, place
from roll.config.schema import ClusterConfig, Config
from roll.envs.registry import check_env
from roll.errors import ConfigError
from roll.pipeline import Pipeline
from roll.rollout.collector import Collector
from roll.run.display import Display
from roll.run.folder import check_unused, create_run_folder, logging_to
from roll.run.metrics import Metrics, Trackers
from roll.run.store import EpisodeStore

log = logging.getLogger(__name__)

_ONE_PROCESS = ClusterConfig(
    remote_train=False, remote_eval=False, remote_env=False, remote_storage=False
)
# torch's threads spin while they wait, which on shared cores slows a run many times over.
_DEFAULT_ENVS = {"GOMP_SPINCOUNT": "5000"}
_SECONDS_TO_CLOSE = 10


def train(config: Config) -> str:
    """Runs the training that `config` describes, and returns the run folder."""
    with ExitStack() as stack:
        stack.enter_context(environment({**_DEFAULT_ENVS, **os.environ, **config.system_envs}))
        display = Display(config.max_steps)
        stack.enter_context(logging_to(display, config, "%(message)s"))
        folder = check_unused(config)
        _check_envs(config)
        # torch is imported only from here on: after system_envs are set, and the quick checks.
        from roll.preflight import check_model

        config, model_dir = check_model(config)
        if config.checkpoint:
            log.warning("checkpoint has no effect: this version saves only the final model")

        create_run_folder(folder, config)
        log_file = logging.FileHandler(folder / "log.txt", encoding="utf-8", errors="replace")
        stack.enter_context(logging_to(log_file, config, "%(asctime)s %(levelname)s %(message)s"))
        trackers = stack.enter_context(closing(Trackers(folder, config)))
        log.info("Training %s. The run folder is %s", config.model.path, folder)

        def report(step: int, metrics: Metrics) -> None:
            trackers.write(step, metrics)
            display.show(step, metrics)

        with open_cluster(config.cluster or _ONE_PROCESS):
            asyncio.run(_run(config, model_dir, folder, report))
        display.finish(folder / "model")
    return str(folder)


def _check_envs(config: Config) -> None:
    for name, env in config.envs.items():
        try:
            if env.groups:
                check_env(env.type, env.args)
            check_env(env.type, env.args | env.eval_args)
        except ConfigError as error:
            raise ConfigError(f"envs.{name}: {error}") from None


async def _run(
    config: Config, model_dir: str, folder: Path, report: Callable[[int, Metrics], None]
) -> None:
    from roll.rollout.env_worker import EnvWorker
    from roll.samplers.torch_sampler import TorchSampler
    from roll.training.trainer import Trainer

    cluster = config.cluster or _ONE_PROCESS

    def several(cls: type, count: int, remote: bool) -> asyncio.Future:
        return asyncio.gather(*(place(cls, config, model_dir, remote=remote) for _ in range(count)))

    trainer, samplers, env_workers, store = await asyncio.gather(
        place(Trainer, config, model_dir, remote=cluster.remote_train),
        several(TorchSampler, config.sampler.workers, cluster.remote_eval),
        several(EnvWorker, cluster.env_workers, cluster.remote_env),
        place(EpisodeStore, folder, remote=cluster.remote_storage),
    )
    pipeline = Pipeline(
        config=config,
        collector=Collector(config, env_workers, samplers),
        samplers=samplers,
        trainer=trainer,
        store=store,
        report=report,
    )
    gc.freeze()  # else each full collection walks all of torch and transformers
    try:
        await pipeline.run(folder / "model")
    finally:
        gc.unfreeze()
        closed = asyncio.gather(*(w.call("close") for w in env_workers), return_exceptions=True)
        with suppress(TimeoutError):  # a worker that is stuck in an env ends with Ray
            await asyncio.wait_for(closed, _SECONDS_TO_CLOSE)
