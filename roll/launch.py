"""Sets a run up around the pipeline, and takes it down again."""

import asyncio
import gc
import logging
import os
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from roll.cluster.environment import environment
from roll.cluster.handles import Handle, open_cluster, place
from roll.config.schema import ClusterConfig, Config
from roll.envs.loops import outside_loop
from roll.envs.registry import check_envs
from roll.pipeline import Pipeline
from roll.preflight import check_model
from roll.rollout.collector import Collector
from roll.run.display import Display
from roll.run.folder import check_unused, create_run_folder, logging_to
from roll.run.metrics import Trackers

log = logging.getLogger(__name__)

_ONE_PROCESS = ClusterConfig(
    remote_train=False, remote_eval=False, remote_env=False, remote_storage=False
)
_DEFAULT_ENVS = {
    # torch's threads spin while they wait, which on shared cores slows a run many times over.
    "GOMP_SPINCOUNT": "5000",
    # Actors reuse the memory of freed tensors, and don't fault it in again at every step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}
_SECONDS_TO_CLOSE = 10


def train(config: Config) -> str:
    """Runs the training that `config` describes, and returns the run folder."""
    display = Display(config.max_steps)
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(environment({**_DEFAULT_ENVS, **os.environ, **config.system_envs}))
        enter(logging_to(display, config, "%(message)s"))
        folder = check_unused(config)
        check_envs(config.envs)
        config, model_dir = check_model(config)
        log.info("Training %s. The run folder is %s", config.model.path, folder)
        if config.checkpoint:
            log.warning("checkpoint has no effect: this version saves only the final model")

        enter(open_cluster(config.cluster or _ONE_PROCESS))
        enter(outside_loop())  # a notebook has one running
        runner = enter(asyncio.Runner(loop_factory=asyncio.new_event_loop))
        trainer, samplers, env_workers, store = runner.run(_place(config, model_dir, folder))

        create_run_folder(folder, config)  # only now, so that a failed start doesn't use it up
        log_file = logging.FileHandler(folder / "log.txt", encoding="utf-8", errors="replace")
        enter(logging_to(log_file, config, "%(asctime)s %(levelname)s %(message)s"))
        trackers = enter(closing(Trackers(folder, config)))
        pipeline = Pipeline(
            config=config,
            collector=Collector(config, env_workers, samplers),
            samplers=samplers,
            trainer=trainer,
            store=store,
            reporters=[trackers.write, display.show],
        )
        runner.run(_run(pipeline, env_workers, folder / "model"))
    display.finish(folder / "model")
    return str(folder)


async def _place(config: Config, model_dir: str, folder: Path) -> Any:
    cluster = config.cluster or _ONE_PROCESS

    def several(part: str, count: int, remote: bool) -> asyncio.Future[list[Handle]]:
        starts = [place(part, config, model_dir, remote=remote) for _ in range(count)]
        return asyncio.gather(*starts)

    return await asyncio.gather(
        place("roll.training.trainer:Trainer", config, model_dir, remote=cluster.remote_train),
        several(
            "roll.samplers.torch_sampler:TorchSampler", config.sampler.workers, cluster.remote_eval
        ),
        several("roll.rollout.env_worker:EnvWorker", cluster.env_workers, cluster.remote_env),
        place("roll.run.store:EpisodeStore", folder, remote=cluster.remote_storage),
    )


async def _run(pipeline: Pipeline, env_workers: list[Handle], model_dir: Path) -> None:
    gc.freeze()  # else each full collection walks all of torch and transformers
    try:
        await pipeline.run(model_dir)
    finally:
        gc.unfreeze()
        closed = asyncio.gather(*(w.call("close") for w in env_workers), return_exceptions=True)
        with suppress(TimeoutError):  # a worker that is stuck in an env ends with Ray
            await asyncio.wait_for(closed, _SECONDS_TO_CLOSE)
