"""Starts and stops a Ray of our own, which talks to loopback only.

Left alone, Ray finds its address through a public DNS server, listens on every interface, and
asks the cloud providers' metadata services where it runs, even with usage statistics off.
"""

import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from roll.cluster.environment import environment
from roll.errors import ConfigError

# Ray reads its token once in a process, so every run of the process uses the same one.
_TOKEN = secrets.token_hex(32)


@contextmanager
def private_ray() -> Iterator[None]:
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use this very interpreter
        "RAY_worker_niceness": "0",
        "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` is found through the home
    }
    with environment(settings), tempfile.TemporaryDirectory(prefix="roll-ray-") as home:
        import ray
        from ray._private import ray_constants

        if ray.is_initialized():
            raise ConfigError("Ray is already running in this process. Stop it, or use ~cluster.")
        ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before the settings
        # Ray skips the metadata services if its home folder holds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            with environment({"HOME": home, "USERPROFILE": home}):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    num_gpus=0,
                    resources={"TPU": 0},  # a TPU's type would be read from the metadata service
                    logging_level=logging.WARNING,
                )
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would close no env
            yield
        finally:
            ray.shutdown()
