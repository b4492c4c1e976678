"""Runs one rank of the trainer. The driver calls all ranks through `TrainerClient`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from roll.algo.schedules import lr_factor
from roll.algo.statistics import mean
from roll.cluster.rendezvous import Rank
from roll.config.schema import Config
from roll.model.forward import logit_chunk_rows
from roll.model.loading import (
    align_weights,
    can_share_prefixes,
    load_model,
    prefer_sparse_attention,
    return_freed_memory,
    set_up_torch,
    vision_modules,
)
from roll.model.packing import make_packs
from roll.training.batch import Packer
from roll.training.checkpoint_state import CheckpointState
from roll.training.critic import Critic
from roll.training.diagnostics import TrainDiagnostics
from roll.training.engines.base import Engine
from roll.training.engines.deepspeed import DeepSpeedEngine
from roll.training.engines.torch import TorchEngine
from roll.training.export import export_model
from roll.training.frozen import load_teacher
from roll.training.own_loss import LossFailed, OwnLoss
from roll.training.partition import RankBatch
from roll.training.passes import Passes
from roll.training.policy import Policy
from roll.training.ranks import Ranks
from roll.training.saver import CheckpointSaver
from roll.training.sender import WeightSender
from roll.training.weights import Weights
from roll.types import FileChunk, Ids, Metrics, Sample


class TrainerWorker:
    """Holds one rank's policy and optimiser, and trains on that rank's share of each batch.

    Ranks wait for each other inside most methods, so every rank must get the same calls.
    """

    def __init__(self, config: Config, model_dir: str, rank: Rank) -> None:
        self._config, self._model_dir = config, model_dir
        self._ranks = ranks = Ranks(rank, config.trainer.workers)
        device = set_up_torch(config.device, max(1, (config.threads or 1) // ranks.count))
        model = load_model(config, model_dir, merge_adapter=not config.model.lora)
        if config.device == "cpu" and config.trainer.zero_stage == 0:
            align_weights(model)  # so that a sampler can use them: see `Config.shares_weights`
        for module in vision_modules(model):
            module.requires_grad_(config.trains_vision)
        teacher = load_teacher(config, model_dir) if config.algo.teacher else None
        models = [model] if teacher is None else [model, teacher]  # they run on the same packs
        share_prefixes = config.trainer.share_prefixes and all(map(can_share_prefixes, models))
        for each in models if share_prefixes else []:
            prefer_sparse_attention(each, device)
        self._packer = Packer(
            pack_tokens=config.trainer.pack_tokens,
            share_prefixes=share_prefixes,
            ranks=ranks,
            device=device,
            blank_image=model.images.blank if model.images and ranks.count > 1 else (),
        )
        self._weights = Weights(model, config)
        self.policy = Policy(model, config, self._weights.adapter, teacher)
        state, self._diagnostics = CheckpointState(self.policy), TrainDiagnostics(self.policy)
        self.engine: Engine = (
            DeepSpeedEngine(self.policy, config, device, ranks)
            if config.trainer.backend == "deepspeed"
            else TorchEngine(self.policy, config.trainer, device)
        )
        self._passes = Passes(
            config=config,
            policy=self.policy,
            engine=self.engine,
            packer=self._packer,
            own_loss=OwnLoss(config.algo, ranks) if config.algo.has_own_loss else None,
            load_reference=self._load_reference,
        )
        self.critic = Critic(config, self.policy, self.engine, self._packer)
        self.sender = WeightSender(config, self._weights, self.engine, ranks)
        self.saver = CheckpointSaver(config, state, self.engine, ranks, self._onload, self._offload)
        self._last_step_applied, self._loss_error = 0, ""
        self._offload()

    def _load_reference(self) -> Any:
        model = load_model(self._config, self._model_dir)
        if self._packer.share_prefixes:
            prefer_sparse_attention(model, self._packer.device)
        return model

    def update(self, batch: RankBatch, step: int, probe_prompts: Sequence[Ids] = ()) -> Metrics:
        """Takes one optimiser step for each minibatch. Returns metrics over all ranks.

        Args:
            probe_prompts: The same few prompts at every step, for `TrainDiagnostics`.
        """
        config, packer, passes = self._config, self._packer, self._passes
        batch = batch.with_samples()
        self._onload()
        probes = list(make_packs(probe_prompts, packer.pack_tokens, packer.share_prefixes))
        self._diagnostics.before_update(self.engine, probes)
        fixed, losses, norms = passes.fixed_logprobs(batch), [], []
        self._loss_error = ""
        for number, minibatch in enumerate(batch.minibatches):
            try:
                losses.append(passes.backward(batch, minibatch, fixed, is_first=number == 0))
            except LossFailed as error:
                if number == 0:
                    raise
                # The last step's weights are gone, so only a finished step can still be saved.
                self._loss_error = self._loss_error or str(error)
                continue
            if number == 0:
                diagnostics = self._diagnostics.layer_rms(self.engine)
            self._last_step_applied = step
            norms.append(self.engine.step(self._lr_factor(step)))
        diagnostics |= self._diagnostics.after_update(self.engine, probes)
        self._offload()

        gaps = (fixed.old - passes.sampled_logprobs(batch)).abs()
        gap = "policy/lag_gap" if config.rollout.lag else "policy/logprob_gap"
        computed = int(sum(terms["tokens/computed"] for terms in losses))
        metrics = {name: mean(terms[name] for terms in losses) for name in losses[0]} | {
            **diagnostics,
            gap: float(gaps.max()),
            f"{gap}_mean": float(gaps.mean()),
            **self._update_metrics(batch, step, norms, computed // config.algo.epochs),
        }
        metrics["policy/skipped_updates"] += len(batch.minibatches) - len(norms)
        return metrics

    def loss_error(self) -> str:
        """Returns the error of a user's loss for which `update` skipped a minibatch, if any."""
        return self._loss_error

    def supervised_update(self, batch: RankBatch, step: int) -> Metrics:
        """Takes one optimiser step on `supervised_loss`. Returns metrics over all ranks."""
        self._onload()
        loss, computed = self._passes.supervised(batch)
        self._last_step_applied = step
        norm = self.engine.step(self._lr_factor(step))
        self._offload()
        return {"sft/loss": loss} | self._update_metrics(batch, step, [norm], computed)

    @torch.no_grad()
    def supervised_loss(self, batch: RankBatch) -> float:
        """Returns the mean negative log-likelihood of the masked tokens, at temperature 1."""
        return self._passes.supervised(batch)[0]

    def _lr_factor(self, step: int) -> float:
        trainer = self._config.trainer
        return lr_factor(trainer, step, trainer.schedule_steps or self._config.max_steps)

    def _update_metrics(
        self, batch: RankBatch, step: int, gradient_norms: list[float], computed_tokens: int
    ) -> Metrics:
        return {
            "policy/grad_norm": mean(gradient_norms),
            "policy/skipped_updates": sum(not math.isfinite(norm) for norm in gradient_norms),
            "policy/lr": self._config.trainer.lr * self._lr_factor(step),
            "tokens/trained": batch.trained_tokens,
            "tokens/total": batch.total_tokens,
            "tokens/computed": computed_tokens,
        }

    def shares_prefixes(self) -> bool:
        """Whether samples are packed as prefix trees, which not every architecture allows."""
        return self._packer.share_prefixes

    def last_step_applied(self) -> int:
        """Returns the last step that has changed the weights in this process, even in part."""
        return self._last_step_applied

    # The smoke test

    def try_update(self, batch: RankBatch) -> float:
        """Computes the first minibatch's gradient without applying it. Returns its norm."""
        self._onload()
        passes = self._passes
        if passes.own_loss:
            passes.own_loss.checks_packing = True
        passes.backward(batch, batch.minibatches[0], passes.fixed_logprobs(batch), is_first=True)
        if passes.own_loss:
            passes.own_loss.checks_packing = False
        norm = self.engine.discard_gradient()
        self._offload()
        return norm

    @torch.no_grad()
    def compare_logprobs(
        self, batch: RankBatch, samples: list[Sample]
    ) -> dict[str, tuple[float, float]]:
        """Compares the sampler's and the packed trainer's log-probs with a plain forward pass.

        `samples` is the whole batch, since every rank must join each plain pass. Returns the
        largest and the mean difference, under the keys "sampler" and "trainer".
        """
        packed = self._passes.logprobs(self.policy.logprobs, batch, batch.own_indices)
        plain, checked, first = list[float](), list[int](), 0
        for sample in samples:
            trained = np.flatnonzero(sample.loss_mask).tolist()
            # Each token costs a row of logits, so a long sample is checked at evenly spaced tokens.
            stride = math.ceil(len(trained) / logit_chunk_rows(self.policy.model))
            positions = trained[::stride]
            plain += self.engine.run(self.policy.plain_logprobs, sample.ids, positions).tolist()
            checked += range(first, first + len(trained), stride)
            first += len(trained)
        gaps = {
            name: np.abs(logprobs.numpy(force=True)[checked] - plain)
            for name, logprobs in {
                "sampler": self._passes.sampled_logprobs(batch),
                "trainer": packed,
            }.items()
        }
        return {name: (float(gap.max()), float(gap.mean())) for name, gap in gaps.items()}

    # The end of the run

    def end_training(self) -> None:
        """Returns malloc's freed memory to the OS, since a save and the export can't reuse it."""
        return_freed_memory()

    def begin_export(self) -> None:
        """Gathers the whole model in rank 0."""
        keep = self._ranks.index == 0
        self._export = export_model(self._config, self._model_dir, self._weights, self.engine, keep)

    def next_export_chunk(self) -> FileChunk | None:
        """Returns the next chunk of the exported files, or None at the end. For rank 0 only."""
        return next(self._export, None)

    def close(self) -> None:
        self.saver.abandon()
        self.engine.close()

    def _onload(self) -> None:
        if self._config.colocated:
            self.engine.onload()

    def _offload(self) -> None:
        """Frees GPU memory for the samplers, if they share the trainer's GPUs."""
        if self._config.colocated:
            self.engine.offload()
            torch.cuda.empty_cache()
