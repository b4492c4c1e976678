"""Samples replies from a transformers model, with batched decoding and a shared KV cache."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from roll.config.schema import Config
from roll.errors import ConfigError, RunError
from roll.model.cpu_linear import packed_weights
from roll.model.forward import logit_chunk_rows, next_token_logprobs
from roll.model.loading import aligned, load_model, set_up_torch
from roll.model.tokenizer import StopChecker
from roll.samplers.base import DIVERGED, WeightVersionGuard, check_tokens
from roll.samplers.torch.context import Context
from roll.samplers.torch.kv_cache import make_cache
from roll.types import Ids, Reply, Request, common_prefix
from roll.utils.deadlines import report_progress
from roll.utils.result_queue import POLL_SECONDS
from roll.weight_sync.messages import Message
from roll.weight_sync.receiver import WeightReceiver

# Packing the weights takes as long as it saves in about ten decoding steps. So the sampler waits
# for a reply to pass this length, which suggests that it will go on.
TOKENS_BEFORE_PACKING_WEIGHTS = 6


class _Draft:
    """An unfinished reply. It has its own random generator, so other requests can't affect it."""

    def __init__(self, request: Request) -> None:
        self.request, self.prompt_hash = request, hash(request.prompt)
        self.random = random.Random(request.seed)
        self.ids: Ids = ()
        self.logprobs: tuple[float, ...] = ()
        self.stopped = False
        self.version = 0  # of the weights that sampled the first token

    @property
    def is_done(self) -> bool:
        return self.stopped or len(self.ids) == self.request.max_new_tokens


class TorchSampler:
    """Samples replies in plain torch. The methods are documented on `TrainableSampler`."""

    def __init__(self, config: Config, model_dir: str) -> None:
        self._device = set_up_torch(config.device, config.threads)
        model = load_model(config, model_dir)
        self._model = model.requires_grad_(False).to(self._device)
        self._parameters = dict(self._model.named_parameters())
        self._shares_weights = config.shares_weights
        for parameter in self._parameters.values():
            # Weights that are memory-mapped from a file aren't aligned, which changes rounding.
            # A copy gives bitwise the same results as weights that are restored after `offload`.
            parameter.data = parameter.data.clone()
        budget = int(config.sampler.cache_gb * 2**30)
        self._cache = make_cache(self._model, budget, config.rollout.max_context)
        if self._cache.capacity < config.rollout.max_context:
            raise ConfigError(
                f"sampler.cache_gb: {config.sampler.cache_gb:g} GB holds {self._cache.capacity} "
                f"tokens, and rollout.max_context is {config.rollout.max_context}. "
                "Raise sampler.cache_gb or lower rollout.max_context."
            )
        self._guard, self._stop_checker = WeightVersionGuard(model), StopChecker(model_dir)
        self._receiver = WeightReceiver(config, model_dir, self._device)
        self._drafts: dict[Any, _Draft] = {}

    def submit(self, requests: dict[Any, Request]) -> None:
        check_tokens(requests.values(), self._model.get_input_embeddings().num_embeddings)
        self._drafts |= {key: _Draft(request) for key, request in requests.items()}

    def poll(self, count: int | None) -> dict[Any, Reply]:
        """Decodes, and returns the replies that have finished.

        With a `count`, finishes every request. With None, decodes only until a reply is done or
        POLL_SECONDS have passed, so that new requests can join the batch.
        """
        version, drafts = self._guard.version(), list(self._drafts.values())
        if count is None:
            # The oldest requests go first, so that they stay in the cache until they are done.
            drafts = next(self._batches_that_fit(drafts))
        until = time.monotonic() + POLL_SECONDS
        for has_finished_one in self._decode(drafts, version, may_pack=count is not None):
            if count is None and (has_finished_one or time.monotonic() > until):
                break
        done = {key: draft for key, draft in self._drafts.items() if draft.is_done}
        self._drafts = {key: draft for key, draft in self._drafts.items() if key not in done}
        return {
            key: Reply(
                ids=draft.ids,
                logprobs=draft.logprobs,
                finish="stop" if draft.stopped else "length",
                version=draft.version,
            )
            for key, draft in done.items()
        }

    def start_batch(self) -> None:
        """Clears the KV cache, whose content affects rounding, so that batches are reproducible."""
        self._cache.clear()

    def offload(self) -> None:
        self._guard.begin()
        self._cache.release()
        for parameter in self._parameters.values():
            parameter.data = parameter.new_empty(0)
        torch.cuda.empty_cache()

    def use_own_weights(self) -> None:
        self._guard.adopt()

    def begin_weights(self) -> None:
        self._guard.begin()

    def load_weights(self, message: Message) -> None:
        bucket = self._receiver.receive(message, into=self._parameters)
        self._guard.add(message)
        for weights in self._receiver.weights(bucket):
            for name, tensor in weights.items():
                parameter = self._parameters[name]
                if self._shares_weights:
                    parameter.data = aligned(tensor)
                    continue
                if parameter.shape != tensor.shape:  # `offload` has freed the parameter
                    parameter.data = parameter.new_empty(tensor.shape)
                parameter.copy_(tensor)  # free if a broadcast has written into the parameter

    def commit_weights(self, version: int) -> None:
        self._guard.commit(version)
        self._cache.clear()

    def close(self) -> None:
        self.offload()

    def _decode(self, drafts: list[_Draft], version: int, may_pack: bool) -> Iterator[bool]:
        """Decodes the drafts to their end. After each step, yields whether a draft has ended."""
        with ExitStack() as stack:
            for batch in self._batches_that_fit(sorted(drafts, key=lambda d: d.request.prompt)):
                while batch:
                    if may_pack and len(batch[0].ids) >= TOKENS_BEFORE_PACKING_WEIGHTS:
                        stack.enter_context(packed_weights(self._model))
                        may_pack = False
                    self._add_token(batch)
                    report_progress()
                    for draft in batch:
                        draft.stopped = self._stop_checker.stops(draft.request, draft.ids)
                        if len(draft.ids) == 1:
                            draft.version = version
                    size, batch = len(batch), [draft for draft in batch if not draft.is_done]
                    yield len(batch) < size

    def _batches_that_fit(self, drafts: list[_Draft]) -> Iterator[list[_Draft]]:
        """Splits the drafts, in order, into batches that fit in the cache at `max_new_tokens`."""
        batch: list[_Draft] = []
        size = 0
        for draft in drafts:
            prompt = draft.request.prompt
            longest = len(prompt) + draft.request.max_new_tokens - 1
            size += longest - (common_prefix(batch[-1].request.prompt, prompt) if batch else 0)
            if batch and (size > self._cache.capacity or len(batch) == self._cache.max_contexts):
                yield batch
                batch, size = [], longest
            batch.append(draft)
        yield batch

    @torch.no_grad()
    def _add_token(self, drafts: list[_Draft]) -> None:
        """Samples a token for each draft, computing each distinct distribution only once."""
        by_context: dict[tuple[Context, float], list[_Draft]] = {}
        for draft in drafts:
            context = Context(draft.prompt_hash, draft.request.prompt, draft.ids)
            by_context.setdefault((context, draft.request.temperature), []).append(draft)
        hidden = self._cache.last_hidden([context for context, _ in by_context])
        # Temperature 0 is greedy, and reports the unscaled log-prob.
        temperatures = torch.tensor([[t or 1.0] for _, t in by_context], device=self._device)
        groups, size = list(by_context.values()), logit_chunk_rows(self._model)
        for start in range(0, len(groups), size):
            rows = slice(start, start + size)
            _sample_tokens(
                groups[rows], next_token_logprobs(self._model, hidden[rows], temperatures[rows])
            )


def _sample_tokens(groups: list[list[_Draft]], logprobs: torch.Tensor) -> None:
    """Appends a sampled token to each draft. `logprobs` is [groups, vocabulary].

    Only the chosen tokens and their log-probs are copied off the device.
    """
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise RunError(DIVERGED)
    uniforms = np.zeros((len(groups), max(map(len, groups))))
    for row, group in zip(uniforms, groups, strict=True):
        row[: len(group)] = [draft.random.random() for draft in group]
    tokens = torch.searchsorted(
        cumulative, cumulative.new_tensor(uniforms) * cumulative[:, -1:], right=True
    )
    for index, group in enumerate(groups):
        if not group[0].request.temperature:
            tokens[index] = logprobs[index].argmax()
    drawn = zip(groups, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True)
    for group, ids, chosen_logprobs in drawn:
        for draft, token, logprob in zip(group, ids, chosen_logprobs, strict=False):
            draft.ids += (token,)
            draft.logprobs += (logprob,)
