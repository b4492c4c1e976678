"""Packs a rank's samples into microbatches: one forward pass each, with per-token tensors."""

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from roll.algo.samples import reply_lengths
from roll.model.packing import Pack, make_packs
from roll.training.critic_plan import CriticBatch
from roll.training.partition import RankBatch, model_input
from roll.training.ranks import Ranks
from roll.types import Ids


@dataclass(frozen=True, kw_only=True)
class Microbatch:
    """One forward pass, and the tokens to train in it.

    A token that several samples share is in the pack once. It is in the tensors below once for
    each of those samples, since their advantages differ.
    """

    pack: Pack
    token_numbers: Tensor  # [tokens] see `RankBatch.token_numbers`
    positions: Tensor  # [tokens] the position in the pack whose output predicts the token
    tokens: Tensor  # [tokens]
    sampled_logprobs: Tensor  # [tokens]
    advantages: Tensor  # [tokens]
    episode_rewards: Tensor  # [tokens]
    sample_lengths: Tensor  # [tokens] the number of trained tokens in the token's sample
    reply_lengths: Tensor  # [turns] trained tokens per turn; the tensors above are in turn order
    value_positions: Tensor  # [turns] the position in the pack of each prompt's last token
    value_targets: Tensor  # [turns]


@dataclass(frozen=True, kw_only=True)
class Packer:
    """Packs sequences into forward passes, so that every rank makes the same number of passes."""

    pack_tokens: int
    share_prefixes: bool
    ranks: Ranks
    device: torch.device
    blank_image: Ids = ()  # set if ZeRO needs every pass to go through the vision tower

    def microbatches(self, batch: RankBatch, indices: Sequence[int]) -> list[Microbatch]:
        """Packs the samples at `indices`. Every rank must call this at the same point."""
        sequences = [model_input(batch.samples[index], self.share_prefixes) for index in indices]
        return [
            self._microbatch(batch, pack, {indices[i]: path for i, path in pack.paths.items()})
            for pack in self.packs(sequences)
        ]

    def critic_passes(self, batch: CriticBatch) -> list[tuple[Pack, dict[int, int]]]:
        """Returns packs, each with the positions of its prompts' last tokens, by prompt index.

        Every rank must call this at the same point.
        """
        ids, passes, first = batch.load_sequences(), [], 0
        # `by_tree` divides prefix trees, and `make_packs` divides padded rows.
        trees = batch.by_tree(self.pack_tokens) if self.share_prefixes else [batch.prompts]
        pack_limit = sys.maxsize if self.share_prefixes else self.pack_tokens
        for prompts in trees:
            ends: dict[int, dict[int, int]] = defaultdict(dict)  # by sequence, then by prompt
            for index, prompt in enumerate(prompts, first):
                ends[prompt.sequence][index] = prompt.length - 1
            first += len(prompts)
            sequences = [ids[number][: max(own.values()) + 1] for number, own in ends.items()]
            by_row = list(ends.values())
            for pack in self._packs(sequences, pack_limit):
                paths = [(path, by_row[row]) for row, path in pack.paths.items()]
                passes.append((pack, {n: int(p[at]) for p, own in paths for n, at in own.items()}))
        return passes + [(empty, {}) for empty in self._padding(len(passes))]

    def packs(self, sequences: Sequence[Ids]) -> list[Pack]:
        """Packs this rank's sequences. Every rank must call this at the same point."""
        packs = self._packs(sequences, self.pack_tokens)
        return packs + self._padding(len(packs))

    def _packs(self, sequences: Sequence[Ids], limit: int) -> list[Pack]:
        packs = make_packs(sequences, limit, self.share_prefixes)
        return [self._with_an_image(p, sequences) if self.blank_image else p for p in packs]

    def _padding(self, count: int) -> list[Pack]:
        """Returns the empty packs that a rank with `count` packs adds, since ZeRO waits for all."""
        [empty] = make_packs([self.blank_image or (0,)], self.pack_tokens, self.share_prefixes)
        most = int(self.ranks.max(torch.tensor(count, device=self.device)))
        return [replace(empty, paths={})] * (most - count)

    def zeros(self, batch: RankBatch) -> Tensor:
        """Returns one zero for each trained token of the whole batch."""
        return torch.zeros(batch.trained_tokens, dtype=torch.float64, device=self.device)

    def _with_an_image(self, pack: Pack, sequences: Sequence[Ids]) -> Pack:
        if pack.ids.min() < 0:  # image tokens are negative
            return pack
        members = list(pack.paths)
        with_blank = [*(sequences[index] for index in members), self.blank_image]
        [pack] = make_packs(with_blank, sys.maxsize, self.share_prefixes)
        return replace(pack, paths={index: pack.paths[i] for i, index in enumerate(members)})

    def _microbatch(self, batch: RankBatch, pack: Pack, paths: dict[int, np.ndarray]) -> Microbatch:
        """`paths` has, by sample index, the positions of that sample's tokens in the pack."""
        samples, numbers = batch.samples, batch.token_numbers
        trained = {index: np.flatnonzero(samples[index].loss_mask) for index in paths}

        def join(values: Callable[[int], Sequence[int] | np.ndarray], dtype: type) -> Tensor:
            joined = np.concatenate([np.empty(0, dtype), *(values(index) for index in paths)])
            return torch.from_numpy(joined.astype(dtype)).to(self.device)

        return Microbatch(
            pack=pack,
            token_numbers=join(lambda i: numbers[i], np.int64),
            positions=join(lambda i: paths[i][trained[i] - 1], np.int64),
            tokens=join(lambda i: [samples[i].ids[at] for at in trained[i].tolist()], np.int64),
            sampled_logprobs=join(lambda i: samples[i].logprobs[trained[i]], np.float64),
            advantages=join(lambda i: samples[i].advantages[trained[i]], np.float64),
            episode_rewards=join(
                lambda i: np.full(len(trained[i]), samples[i].episode_reward), np.float64
            ),
            sample_lengths=join(lambda i: np.full(len(trained[i]), len(trained[i])), np.int64),
            reply_lengths=join(lambda i: reply_lengths(samples[i]), np.int64),
            value_positions=join(lambda i: paths[i][samples[i].turn_starts - 1], np.int64),
            value_targets=join(lambda i: samples[i].value_targets, np.float64),
        )
