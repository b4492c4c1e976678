"""Lets a run continue whose config file gave other values in release df39102 than it does now.

That concerns files in ROLL's format, and files that are or build on a shipped config.
"""

import logging

from roll.config.schema import Config
from roll.utils.nested import flatten

log = logging.getLogger(__name__)
_SECTIONS = {"algo", "envs", "model", "rollout", "trainer"}  # where values have changed


def as_when_run_began(config: Config, saved: Config) -> Config:
    """Returns what `config`'s file gave in that release if `saved` has that, or else `config`.

    Every value that the two readings disagree on must match, so that a real edit of the file is
    still noticed.
    """
    if not (earlier := config.origin.earlier):
        return config
    now, then, stored = (
        dict(flatten(each.model_dump(include=_SECTIONS))) for each in (config, earlier, saved)
    )
    changed = [key for key in then | now if now.get(key) != then.get(key)]
    if not changed or any(stored.get(key) != then.get(key) for key in changed):
        return config
    log.warning(
        "This config now gives other values than when the run began. The run keeps its own: %s",
        "; ".join(f"{key} is {then.get(key)!r}, not {now.get(key)!r}" for key in changed),
    )
    return config.model_copy(update={name: getattr(earlier, name) for name in _SECTIONS})
