"""What a batch of episodes amounts to."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from roll.errors import RunError
from roll.records import Episode, Split

log = logging.getLogger(__name__)
Metrics = dict[str, float]


def summarise(split: Split, episodes: list[Episode]) -> Metrics:
    metrics = _summarise(split, episodes)
    for env in sorted({episode.task.slot.env for episode in episodes}):
        metrics |= _summarise(f"{split}/{env}", [e for e in episodes if e.task.slot.env == env])
    return metrics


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
    if dropped := {(e.task.slot[:2], e.task.refill) for e in episodes if e.dropped}:
        metrics["dropped_groups"] = len(dropped)
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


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
def timed(metrics: Metrics, phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    name = f"time/{phase}"
    metrics[name] = metrics.get(name, 0.0) + time.perf_counter() - start
