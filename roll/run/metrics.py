"""What a batch of episodes amounts to."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np

from roll.errors import RunError
from roll.records import Episode, Split
from roll.tracing import tracer

log = logging.getLogger(__name__)
Metrics = dict[str, float]


def summarise(split: Split, episodes: list[Episode]) -> Metrics:
    metrics = _summarise(split, episodes)
    for env in sorted({episode.task.slot.env for episode in episodes}):
        own = [episode for episode in episodes if episode.task.slot.env == env]
        metrics |= _summarise(f"{split}/{env}", own)
        metrics |= {f"episodes/{split}/{env}/{name}": x for name, x in _symptoms(own).items()}
    return metrics | _critic(episodes)


def _symptoms(episodes: list[Episode]) -> Metrics:
    """For the doctor. They stand apart from the env's own metrics, which may have any name."""
    symptoms: Metrics = {"count": len(episodes)}
    groups = defaultdict(list)
    for episode in (played := [episode for episode in episodes if not episode.failed]):
        groups[episode.task.slot.group, episode.task.refill].append(episode.reward)
    if groups:
        symptoms["reward_min"] = min(map(min, groups.values()))
        symptoms["reward_max"] = max(map(max, groups.values()))
        symptoms["context_full"] = fmean(episode.end == "max_context" for episode in played)
    if uniform := [len(set(rewards)) == 1 for rewards in groups.values() if len(rewards) > 1]:
        symptoms["uniform_groups"] = fmean(uniform)
    if cut := [turn.finish == "length" for episode in played for turn in episode.turns]:
        symptoms["replies_cut"] = fmean(cut)
    return symptoms


def _critic(episodes: list[Episode]) -> Metrics:
    """How well it foretold this batch, before it trained on it."""
    turns = [t for episode in episodes for t in episode.turns if t.value_target is not None]
    if not turns:
        return {}
    values, targets = np.array([(turn.value, turn.value_target) for turn in turns]).T
    metrics = {
        "critic/value": values.mean(),
        "critic/target": targets.mean(),
        "critic/target_std": targets.std(),
        "critic/error": np.sqrt(np.square(values - targets).mean()),
    }
    if np.ptp(targets):
        metrics["critic/explained_variance"] = 1 - (targets - values).var() / targets.var()
    return {name: float(value) for name, value in metrics.items()}


def _summarise(prefix: str, episodes: list[Episode]) -> Metrics:
    played = [episode for episode in episodes if not episode.failed]
    names = sorted({name for episode in played for name in episode.metrics})
    metrics = {name: fmean(e.metrics[name] for e in played if name in e.metrics) for name in names}
    if "success" in metrics:  # an episode with no turn had no chance to report its failure
        able = {e.task.slot.env for e in played if "success" in e.metrics}
        rated = [
            e for e in played if "success" in e.metrics or (not e.turns and e.task.slot.env in able)
        ]
        metrics["success"] = fmean(episode.metrics.get("success", 0.0) for episode in rated)
    if played:
        metrics["reward"] = fmean(episode.reward for episode in played)
        metrics["turns"] = fmean(len(episode.turns) for episode in played)
    metrics["errors"] = len(episodes) - len(played)
    if dropped := {(e.task.slot.its_group, e.task.refill) for e in episodes if e.dropped}:
        metrics["dropped_groups"] = len(dropped)
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def finite(metrics: Metrics) -> Metrics:
    return {name: x for name, x in sorted(metrics.items()) if math.isfinite(x)}


def report_failures(episodes: list[Episode], max_error_rate: float) -> None:
    """Logs each failed episode, and stops the run if there are too many."""
    failed = [episode for episode in episodes if episode.failed]
    causes = [str(episode.error).strip().splitlines()[-1] for episode in failed]
    for number, (episode, cause) in enumerate(zip(failed, causes, strict=True)):
        task = episode.task
        where = f"turn {len(episode.turns)}" if episode.turns else "before turn 1"
        text = f"{task.id} failed (env {task.slot.env}, seed {task.seed}, {where})"
        # One traceback for each cause keeps a batch of equal failures readable.
        detail = f"\n{episode.error}" if causes.index(cause) == number else f" {cause}"
        log.warning("%s:%s", text, detail)
    if unplayed := [e for e in episodes if e.end == "max_context" and not e.turns]:
        cause = unplayed[0].error or "See rollout.max_context"
        log.warning("%d episodes had no room for a first reply. %s", len(unplayed), cause)
    if failed and len(failed) > max_error_rate * len(episodes):
        raise RunError(
            f"{len(failed)} of {len(episodes)} episodes failed, more than rollout.max_error_rate "
            f"({max_error_rate:g}) allows. The commonest cause: "
            f"{Counter(causes).most_common(1)[0][0]}"
        )


@contextmanager
def timed(metrics: Metrics, phase: str, step: int) -> Iterator[None]:
    start = time.perf_counter()
    with tracer.span("update" if phase == "train" else phase, step=step):
        yield
    name = f"time/{phase}"
    metrics[name] = metrics.get(name, 0.0) + time.perf_counter() - start
