"""Says whether the trainer, the samplers or the envs set a run's pace, and which key to change."""

from typing import NamedTuple

from roll.debug.history import RECENT, History

_STEPS = 20  # how many of the latest steps count. Under lag, single steps differ widely
_SEVERE_IDLE_SHARE = 0.75


class IdleShares(NamedTuple):
    """The shares of the steps' time in which the trainer and the samplers had no work."""

    trainer: float
    samplers: float


def idle_shares(run: History) -> IdleShares | None:
    rows = [row for row in run.rows if "time/trainer_idle" in row][-_STEPS:]
    if not (seconds := sum(row["time/step"] for row in rows)):
        return None
    idle = (sum(row[f"time/{role}_idle"] for row in rows) for role in ("trainer", "sampler"))
    return IdleShares(*(each / seconds for each in idle))


def describe_bottleneck(run: History) -> str | None:
    """Returns which side is the slowest and what to change, or None if the run has no timings."""
    if not (idle := idle_shares(run)):
        return None
    rollout = run.config.rollout
    # The trainer waits for the samplers while they are busy, and otherwise for the envs.
    sampling = min(idle.trainer, 1 - idle.samplers)
    shares = {"trainer": 1 - idle.trainer, "samplers": sampling, "envs": idle.trainer - sampling}
    overlap = "set rollout.schedule=stream with rollout.lag=4"
    if rollout.schedule == "stream":
        overlap = f"raise rollout.lag from {rollout.lag}"
    overlap = f"To run more episodes at once, {overlap} (in a new run, which may use resume_from)"
    fewer_epochs = ", or lower algo.epochs" if run.config.algo.epochs > 1 else ""
    advice = {
        "trainer": f"the trainer. With more GPUs or cores, raise trainer.workers{fewer_epochs}",
        # A sampler with a single request counts as busy, and may have room for many more.
        "samplers": "the samplers. If they are full, raise sampler.workers or lower the envs' "
        f"max_new_tokens. Otherwise they wait for long replies. {overlap}",
        "envs": f"the envs. {overlap}. An env with get_state gains less from that, since each of "
        "its slots plays one episode at a time. If the envs are short of CPU, raise "
        "cluster.env_workers or their max_concurrent",
    }
    return (
        f"the trainer is idle for {idle.trainer:.0%} of a step, and the samplers for "
        f"{idle.samplers:.0%}. The bottleneck is {advice[max(shares, key=shares.__getitem__)]}."
    )


def trainer_starved(run: History) -> str | None:
    """Reports that a stream leaves the trainer idle most of the time. Batches do so by design."""
    rollout, idle = run.config.rollout, idle_shares(run)
    has_settled = len(run.series("time/trainer_idle")) >= RECENT * (rollout.lag + 1)
    if rollout.schedule == "stream" and idle and (has_settled or run.is_over):
        return describe_bottleneck(run) if idle.trainer > _SEVERE_IDLE_SHARE else None
    return None
