"""Samples replies from a transformers model, many at a time."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from roll.config.schema import Config
from roll.errors import ConfigError, RunError
from roll.model.forward import next_token_logprobs, rows_at_once
from roll.model.loading import load_model
from roll.records import Ids, Reply, Request, common_prefix
from roll.samplers.kv_cache import make_cache


class _Draft:
    """A reply in the making, with its own generator."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.random = random.Random(request.seed)
        self.ids: Ids = ()
        self.logprobs: tuple[float, ...] = ()

    @property
    def stopped(self) -> bool:
        return self.ids[-1] in self.request.stop_ids


class TorchSampler:
    def __init__(self, config: Config, model_dir: str) -> None:
        self._model = load_model(model_dir, config.threads).requires_grad_(False)
        self._parameters = dict(self._model.named_parameters())
        self._cache = make_cache(self._model, int(config.sampler.cache_gb * 2**30))
        if self._cache.capacity < config.rollout.max_context:
            raise ConfigError(
                f"sampler.cache_gb: {config.sampler.cache_gb:g} GB holds {self._cache.capacity} "
                f"tokens, and rollout.max_context is {config.rollout.max_context}. "
                "Raise the first or lower the second."
            )
        self._version: int | None = None  # None until an update is whole
        self._loaded: set[str] = set()

    def generate(self, requests: dict[Any, Request]) -> dict[Any, Reply]:
        if self._version is None:
            raise RunError("The sampler has no complete weights yet")
        largest = max(max(request.prompt) for request in requests.values())
        if largest >= self._model.get_input_embeddings().num_embeddings:
            raise RunError(f"The model has no token {largest}. Is this its own tokenizer?")
        drafts = {key: _Draft(request) for key, request in requests.items()}
        for live in self._waves(list(drafts.values())):
            while live:
                self._add_token(live)
                live = [d for d in live if not d.stopped and len(d.ids) < d.request.max_new_tokens]
        return {
            key: Reply(
                ids=draft.ids,
                logprobs=draft.logprobs,
                finish="stop" if draft.stopped else "length",
                version=self._version,
            )
            for key, draft in drafts.items()
        }

    def clear_cache(self) -> None:
        """What is cached changes the last bits, so each batch starts from nothing."""
        self._cache.clear()

    @torch.no_grad()
    def load_weights(self, bucket: dict[str, np.ndarray]) -> None:
        self._version = None
        for name, array in bucket.items():
            if name not in self._parameters or self._parameters[name].shape != array.shape:
                raise RunError(f"The sampler's model has no tensor {name} of shape {array.shape}")
            np.copyto(self._parameters[name].numpy(), array)
            self._loaded.add(name)

    def commit_weights(self, version: int) -> None:
        missing, self._loaded = self._parameters.keys() - self._loaded, set()
        if missing:
            raise RunError(f"Weights version {version} lacks {', '.join(sorted(missing))}")
        self._cache.clear()
        self._version = version

    def _waves(self, drafts: list[_Draft]) -> Iterator[list[_Draft]]:
        """Splits the requests so that each part fits in the cache even at its longest."""
        wave: list[_Draft] = []
        size = 0
        for draft in sorted(drafts, key=lambda draft: draft.request.prompt):
            prompt = draft.request.prompt
            longest = len(prompt) + draft.request.max_new_tokens - 1
            size += longest - (common_prefix(wave[-1].request.prompt, prompt) if wave else 0)
            if wave and size > self._cache.capacity:
                yield wave
                wave, size = [], longest
            wave.append(draft)
        yield wave

    def _add_token(self, drafts: list[_Draft]) -> None:
        alike: dict[tuple[Ids, float], list[_Draft]] = {}
        for draft in drafts:
            context = draft.request.prompt + draft.ids
            alike.setdefault((context, draft.request.temperature), []).append(draft)
        hidden = self._cache.last_hidden([context for context, _ in alike])
        # Temperature 0 is greedy, and reports the unscaled log-prob.
        temperatures = torch.tensor([[temperature or 1.0] for _, temperature in alike])
        groups, size = list(alike.values()), rows_at_once(self._model)
        for start in range(0, len(groups), size):
            rows = slice(start, start + size)
            logprobs = next_token_logprobs(self._model, hidden[rows], temperatures[rows])
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64).numpy()
            for group, row, edges in zip(groups[rows], logprobs.numpy(), cumulative, strict=True):
                _draw(group, row, edges)


def _draw(drafts: list[_Draft], logprobs: np.ndarray, cumulative: np.ndarray) -> None:
    if not np.isfinite(cumulative[-1]):
        raise RunError("The model's output is not finite. If it diverged, lower trainer.lr.")
    for draft in drafts:
        if draft.request.temperature:
            token = int(cumulative.searchsorted(draft.random.random() * cumulative[-1], "right"))
        else:
            token = int(logprobs.argmax())
        draft.ids += (token,)
        draft.logprobs += (float(logprobs[token]),)
