"""From episodes to what the trainer sees."""

from collections.abc import Iterator

import numpy as np

from roll.records import Episode, Ids, Sample, Span
from roll.seeds import derive_seed


def to_samples(episodes: list[Episode]) -> list[Sample]:
    return [sample for episode in episodes if episode.trained for sample in _split(episode)]


def _split(episode: Episode) -> Iterator[Sample]:
    """A turn joins the sample before it if its prompt extends that, and else starts a new one."""
    group = episode.task.slot[:2]
    ids: Ids = ()
    spans: tuple[Span, ...] = ()
    for turn, prompt in zip(episode.turns, episode.prompts(), strict=True):
        if turn.keep < len(ids):
            yield Sample(group=group, ids=ids, spans=spans)
            spans = ()
        ids = prompt + turn.reply_ids
        span = Span(
            start=len(prompt),
            logprobs=turn.logprobs,
            advantage=turn.advantage or 0.0,
            value_target=turn.value_target or 0.0,
        )
        spans += (span,)
    if spans:
        yield Sample(group=group, ids=ids, spans=spans)


def minibatches(samples: list[Sample], count: int, *seed: int) -> list[list[int]]:
    """Indices in `count` even parts. Whole groups are shuffled, to keep their shared prefixes."""
    rank = {group: derive_seed(*seed, *group) for group in {sample.group for sample in samples}}
    order = sorted(range(len(samples)), key=lambda index: rank[samples[index].group])
    return [part.tolist() for part in np.array_split(order, count) if len(part)]
