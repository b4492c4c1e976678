"""Checks the model before any worker starts. It reads only files, as importing torch is slow."""

import logging
import os

import psutil

from roll.config.schema import Config
from roll.model.files import fetch_model, learned_positions

log = logging.getLogger(__name__)


def check_model(config: Config) -> tuple[Config, str]:
    """Returns the config with what was left open decided, and the model's local folder."""
    model_dir, rollout = fetch_model(config.model.path), config.rollout
    positions = learned_positions(model_dir)
    if positions and positions < rollout.max_context:
        log.warning("rollout.max_context is lowered to the model's %d positions", positions)
        rollout = rollout.model_copy(update={"max_context": positions})
    # Thread counts change the last bits, so the driver chooses one for every placement.
    threads = config.threads or _cores()
    return config.model_copy(update={"rollout": rollout, "threads": threads}), model_dir


def _cores() -> int:
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(asked))
    physical = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else physical
    return min(physical, allowed)
