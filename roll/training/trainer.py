"""Updates the policy from samples. It never learns which env or manager made them."""

import copy
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from roll.algo.losses import clipped_loss, kl_penalty
from roll.algo.samples import minibatches
from roll.algo.schedules import rate_factor
from roll.config.schema import Config
from roll.model.forward import hidden_states
from roll.model.loading import can_share_prefixes, export_model, load_model
from roll.model.packing import make_packs
from roll.records import Ids, Sample
from roll.training.batch import Batch
from roll.training.engine import TorchEngine
from roll.training.policy import Policy

_BUCKET_BYTES = 2**26  # weights travel in parts, so that no process holds a second whole copy


class Trainer:
    def __init__(self, config: Config, model_dir: str) -> None:
        self._config, self._model_dir = config, model_dir
        model, temperature = load_model(model_dir, config.threads), config.rollout.temperature
        self.policy = Policy(model, temperature, critic=config.algo.estimator == "gae")
        self.engine = TorchEngine(self.policy, config.trainer)
        self._reference = None
        if config.algo.kl_coef:
            self._reference = Policy(copy.deepcopy(model), temperature, critic=False)
        if config.trainer.gradient_checkpointing:
            self.policy.checkpoint_layers()
        self._share = config.trainer.share_prefixes and can_share_prefixes(model)

    def update(self, samples: list[Sample], step: int) -> dict[str, float]:
        config, algo = self._config, self._config.algo
        batch = Batch(samples, config.trainer.pack_tokens, self._share)
        factor = rate_factor(config.trainer, step, config.max_steps)
        plan = [
            chosen
            for epoch in range(algo.epochs)
            for chosen in minibatches(samples, algo.minibatches, config.seed, step, epoch)
        ]
        # The first optimiser step fills in its own old log-probs; the rest are needed before it.
        old = _logprobs(self.policy, batch, sorted(set(range(len(samples))) - set(plan[0])))
        reference = _logprobs(self._reference, batch) if self._reference else None
        results, norms = [], []
        for number, chosen in enumerate(plan):
            results.append(self._accumulate(batch, chosen, old, reference, first=number == 0))
            norms.append(self.engine.step(factor))
        return {name: fmean(result[name] for result in results) for name in results[0]} | {
            "policy/logprob_gap": max(result["policy/logprob_gap"] for result in results),
            "policy/grad_norm": fmean(norms),
            "policy/skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "policy/lr": config.trainer.lr * factor,
            "tokens/trained": int(batch.trained.sum()),
            "tokens/total": sum(len(sample.ids) for sample in samples),
            "tokens/computed": sum(r["tokens/computed"] for r in results) // algo.epochs,
        }

    def _accumulate(
        self, batch: Batch, chosen: list[int], old: Tensor, reference: Tensor | None, first: bool
    ) -> dict[str, float]:
        """Adds up one optimiser step's gradient. Its denominators don't depend on the packs."""
        algo = self._config.algo
        tokens = int(batch.trained[chosen].sum())
        turns = sum(len(batch.samples[i].spans) for i in chosen)
        totals: dict[str, float] = defaultdict(float)
        computed, gap = 0, 0.0
        for part in batch.microbatches(chosen):
            logprobs, entropies, values = self.policy(part)
            if first:
                old[part.index] = logprobs.detach()
            before = old[part.index]
            losses, clipped = clipped_loss(
                logprobs, before, part.advantages, algo.clip_low, algo.clip_high
            )
            terms = {
                "policy/loss": losses.sum() / tokens,
                "policy/entropy": entropies.sum() / tokens,
                "policy/clip_fraction": clipped.sum() / tokens,
                "policy/approx_kl": kl_penalty(before, logprobs).sum() / tokens,
            }
            loss = terms["policy/loss"]
            if algo.entropy_coef:
                loss = loss - algo.entropy_coef * terms["policy/entropy"]
            if reference is not None:
                terms["policy/kl"] = kl_penalty(logprobs, reference[part.index]).sum() / tokens
                loss = loss + algo.kl_coef * terms["policy/kl"]
            if values is not None:
                terms["critic/loss"] = (values - part.value_targets).square().sum() / turns
                loss = loss + algo.value_coef * terms["critic/loss"]
            self.engine.backward(loss)
            for name, term in terms.items():
                totals[name] += term.item()
            computed += part.pack.size
            gap = max(gap, float((before - part.sampled_logprobs).abs().max()))
        return totals | {"tokens/computed": computed, "policy/logprob_gap": gap}

    @torch.no_grad()
    def values(self, states: list[Ids]) -> list[float]:
        values = torch.zeros(len(states), dtype=torch.float64)
        for pack in make_packs(states, self._config.trainer.pack_tokens, self._share):
            ends = torch.tensor([path[-1] for path in pack.paths.values()])
            whole = len(pack.paths) == len(states)
            hidden = self.policy.keep(pack) if whole else hidden_states(self.policy.model, pack)
            values[list(pack.paths)] = self.policy.values(hidden, ends)
        return values.tolist()

    @torch.no_grad()
    def rehearse(self, samples: list[Sample]) -> dict[str, float]:
        """How far the sampler's and the packed log-probs lie from the model's own forward pass."""
        plain, sampled = [], []
        for sample in samples:
            ids = torch.tensor(sample.ids)
            at = [span.start + i for span in sample.spans for i in range(len(span.logprobs))]
            logits = self.policy.model(ids[None], use_cache=False).logits[0, np.subtract(at, 1)]
            logprobs = torch.log_softmax(logits / self.policy.temperature, dim=-1)
            plain += logprobs[range(len(at)), ids[at]].tolist()
            sampled += [logprob for span in sample.spans for logprob in span.logprobs]
        packed = _logprobs(
            self.policy, Batch(samples, self._config.trainer.pack_tokens, self._share)
        )
        return {
            "sampler": float(np.abs(np.subtract(sampled, plain)).max()),
            "trainer": float(np.abs(packed.numpy() - plain).max()),
        }

    def weight_buckets(self) -> list[list[str]]:
        buckets: dict[int, list[str]] = defaultdict(list)
        size = 0
        for name, parameter in self.policy.model.named_parameters():
            size += parameter.nbytes
            buckets[size // _BUCKET_BYTES].append(name)
        return list(buckets.values())

    def weights(self, names: list[str]) -> dict[str, np.ndarray]:
        """As arrays, which Ray moves through shared memory without pickling."""
        return {name: self.policy.model.get_parameter(name).detach().numpy() for name in names}

    def export(self, folder: Path) -> None:
        export_model(self.policy.model, self._model_dir, folder)


@torch.no_grad()
def _logprobs(policy: Policy, batch: Batch, chosen: list[int] | None = None) -> Tensor:
    """One for each trained token of the batch, and 0 for those of samples not chosen."""
    logprobs = torch.zeros(int(batch.trained.sum()), dtype=torch.float64)
    for part in batch.microbatches(chosen):
        logprobs[part.index] = policy(part).logprobs
    return logprobs
