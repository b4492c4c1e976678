"""Samples as packs, with flat arrays that say what to train in each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from roll.model.packing import Pack, make_packs
from roll.records import Sample


@dataclass(frozen=True, kw_only=True)
class Microbatch:
    """One entry for each (sample, token): samples that share a token may want opposite things."""

    pack: Pack
    index: Tensor  # [tokens] each token's number in the whole batch
    positions: Tensor  # [tokens] the place in the pack that predicts it
    tokens: Tensor  # [tokens]
    sampled_logprobs: Tensor  # [tokens]
    advantages: Tensor  # [tokens]
    value_positions: Tensor  # [turns] the last token of each prompt
    value_targets: Tensor  # [turns]


class Batch:
    def __init__(self, samples: list[Sample], pack_tokens: int, share: bool) -> None:
        self.samples = samples
        self._pack_tokens, self._share = pack_tokens, share
        self.trained = np.array([sum(len(span.logprobs) for span in s.spans) for s in samples])
        self._first = (self.trained.cumsum() - self.trained).tolist()

    def microbatches(self, chosen: list[int] | None = None) -> Iterator[Microbatch]:
        chosen = list(range(len(self.samples))) if chosen is None else chosen
        # A last token predicts nothing. Without it, turns that differ only there share everything.
        end = -1 if self._share else None
        sequences = [self.samples[i].ids[:end] for i in chosen]
        for pack in make_packs(sequences, self._pack_tokens, self._share):
            yield self._microbatch(pack, {chosen[i]: path for i, path in pack.paths.items()})

    def _microbatch(self, pack: Pack, paths: dict[int, np.ndarray]) -> Microbatch:
        index: list[int] = []
        positions: list[int] = []
        tokens: list[int] = []
        logprobs: list[float] = []
        advantages: list[float] = []
        value_positions, value_targets = [], []
        for i, path in paths.items():
            sample = self.samples[i]
            index += range(self._first[i], self._first[i] + self.trained[i])
            for span in sample.spans:
                start, stop = span.start, span.start + len(span.logprobs)
                positions += path[start - 1 : stop - 1].tolist()
                tokens += sample.ids[start:stop]
                logprobs += span.logprobs
                advantages += [span.advantage] * (stop - start)
                value_positions.append(int(path[start - 1]))
                value_targets.append(span.value_target)
        return Microbatch(
            pack=pack,
            index=torch.tensor(index),
            positions=torch.tensor(positions),
            tokens=torch.tensor(tokens),
            sampled_logprobs=torch.tensor(logprobs, dtype=torch.float64),
            advantages=torch.tensor(advantages, dtype=torch.float64),
            value_positions=torch.tensor(value_positions),
            value_targets=torch.tensor(value_targets, dtype=torch.float64),
        )
