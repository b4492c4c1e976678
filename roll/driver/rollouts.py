"""Plays episodes with no trainer, for `roll rollout` and `roll eval`."""

import logging
from dataclasses import dataclass, field, replace
from itertools import count
from typing import ClassVar

from roll.config.schema import Config
from roll.driver.initial_model import assemble_checkpoint, assembled_model, with_model
from roll.driver.kept import KeptCheckpoint
from roll.driver.launch import Launch
from roll.driver.preflight import check_config, without_trainer
from roll.driver.rl import RLPipeline
from roll.errors import ConfigError
from roll.storage.run_dir import check_unused
from roll.types import Episode, Metrics

log = logging.getLogger(__name__)


def evaluate(config: Config) -> str:
    """Plays the evaluation episodes once, with no trainer, and returns the run folder."""
    return RolloutLaunch(config).run()


@dataclass
class RolloutLaunch(Launch):
    """Plays the evaluation episodes or, with `train_steps`, that many training batches."""

    command: ClassVar[str] = "rollout"

    train_steps: int = 0
    # If set, this checkpoint is evaluated as its own run would evaluate it at that step.
    checkpoint: KeptCheckpoint | None = None
    moved_model: str | None = None  # the current path of the checkpoint's base model
    metrics: Metrics = field(default_factory=dict)  # of the evaluation, once it has been played

    def _steps_to_show(self) -> int:
        return self.train_steps

    def _prepare(self) -> tuple[str, int | None]:
        config = self.config
        self._check_has_episodes()
        check_unused(self._files)
        if config.resume_from:
            log.warning("Only training reads resume_from. To play a checkpoint, use `roll eval`")
        assembled = None
        if self.checkpoint and config.sampler.has_weights:
            assembled = str(assemble_checkpoint(self.checkpoint, self.moved_model) / "model")
        to_check = with_model(config, path=assembled or config.model.path)
        model_dir = check_config(self._only_played_envs(to_check), self.command)
        self._resolve(config, model_dir)
        if config.sampler.has_weights and not assembled:
            assembled = assembled_model(self.config, model_dir, trains=False)
        self._assembled_model = assembled
        return assembled or model_dir, None

    def _running_config(self) -> Config:
        config = without_trainer(self.config)
        # Nothing is trained, so a group in which all episodes are equally good is worth keeping.
        rollout = config.rollout.model_copy(
            update={"drop_uniform_groups": False, "schedule": "batch"}
        )
        return config.model_copy(update={"rollout": rollout})

    def _run_pipeline(self, pipeline: RLPipeline) -> bool:
        self._runner.run(pipeline.rollout.sync_weights(version=0))
        self._runner.run(self._play_batches(pipeline) if self.train_steps else self._eval(pipeline))
        return True

    async def _play_batches(self, pipeline: RLPipeline) -> None:
        for step in range(1, self.train_steps + 1):
            metrics: Metrics = {}
            episodes = await pipeline.schedule.collect(step, metrics)
            del pipeline.state.batches[step]
            await pipeline.store.write_episodes("train", step, episodes)
            pipeline.step = step
            pipeline.report(metrics | pipeline.aggregator.summarise("train", episodes))

    async def _eval(self, pipeline: RLPipeline) -> None:
        step = pipeline.step = self.checkpoint.step if self.checkpoint else 0
        total = sum(e.eval_episodes for e in self.config.envs.values()) * self.config.eval.samples
        ended, show = count(), self._display.show_episodes
        # Retried episodes are counted again, so the count wraps around at `total`.
        pipeline.rollout.on_episode = lambda _: show(next(ended) % total + 1, total)
        episodes = [_with_version(e, step) for e in await pipeline.play_evaluation()]
        await pipeline.store.write_episodes("eval", step, episodes)
        pipeline.aggregator.remember(self._past_metrics())
        self.metrics = pipeline.aggregator.summarise("eval", episodes)
        if self.checkpoint:  # `roll eval` prints a table instead of a line of training progress
            pipeline.reporters.remove(self._display.show)
        pipeline.report(self.metrics)

    def _past_metrics(self) -> Metrics:
        """Returns the eval metrics that the checkpoint's run logged, for envs of unchanged type."""
        if not self.checkpoint:
            return {}
        run, envs = self.checkpoint.run, self.config.envs
        same = [n for n, env in run.config.envs.items() if n in envs and envs[n].type == env.type]
        prefixes = tuple(f"eval/{name}/" for name in same)
        return {k: v for line in run.metrics for k, v in line.items() if k.startswith(prefixes)}

    def _check_has_episodes(self) -> None:
        envs = self.config.envs.values()
        if not envs:
            raise ConfigError("envs is missing, so there is nothing to play: name at least one env")
        if step := self.config.first_empty_step(self.train_steps):
            raise ConfigError(
                f"every env has groups: 0 at step {step}, so there is nothing to play"
            )
        if not self.train_steps and not any(env.eval_episodes for env in envs):
            raise ConfigError("every env has eval_episodes: 0, so there is nothing to play")

    def _only_played_envs(self, config: Config) -> Config:
        """Returns a config for `check_config`, where only the envs to play have `eval_episodes`."""
        if not self.train_steps:
            return config
        envs = {
            name: env.model_copy(update={"eval_episodes": env.max_groups})
            for name, env in config.envs.items()
            if env.max_groups
        }
        return config.model_copy(update={"envs": envs})


def _with_version(episode: Episode, version: int) -> Episode:
    """Returns the episode with `version` as each turn's weight version.

    A sampler labels weights that it loaded itself as version 0, even those of a later checkpoint.
    """
    return replace(episode, turns=tuple(replace(turn, version=version) for turn in episode.turns))
