"""The mlflow tracker. Only a child process imports this module (see `process.py`)."""

import os
import re
import shutil
import time
from pathlib import Path
from zlib import crc32

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag

from roll.monitor.trackers.process import TrackedRun
from roll.utils.nested import flatten


class MlflowTracker:
    """Logs to the mlflow run that is tagged with this run's id, and creates it if needed."""

    def __init__(self, run: TrackedRun) -> None:
        uri, store = os.environ.get("MLFLOW_TRACKING_URI"), Path(run.folder, "mlflow")
        self._client = MlflowClient(uri or store.as_uri())
        found = self._find_or_create(run)
        self._id, self._keys = found.info.run_id, _MlflowKeys()
        self._last_step = {metric.key: metric.step for metric in found.data.to_proto().metrics}
        if not uri:
            # The run's local store is cleared and filled again, so that a step that was trained
            # again after a resume shows its new values.
            shutil.rmtree(values := store / found.info.experiment_id / self._id / "metrics")
            values.mkdir()
            self._last_step = {}
        self._client.update_run(self._id, status="RUNNING")
        # An mlflow parameter can't change, so a value that changed on resuming is logged as a tag.
        keys, logged = _MlflowKeys(), found.data.params
        current = {keys[name]: str(value)[:6000] for name, value in flatten(run.config)}
        params = [Param(key, text) for key, text in current.items() if key not in logged]
        tags = [RunTag(key, text) for key, text in current.items() if logged.get(key, text) != text]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        self.place = f"run {self._id} in {uri or store}"

    def _find_or_create(self, run: TrackedRun) -> Run:
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or run.project)
        for found in self._client.search_runs([experiment], f"tags.roll_id = '{run.id}'"):
            return found
        return self._client.create_run(experiment, tags={"roll_id": run.id}, run_name=run.name)

    def _experiment(self, name: str) -> str:
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            if found := self._client.get_experiment_by_name(name):  # another trial created it
                return found.experiment_id
            raise

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        batch = [Metric(self._keys[name], x, now, step) for name, x in metrics.items()]
        new = [metric for metric in batch if step > self._last_step.get(metric.key, -1)]
        self._client.log_batch(self._id, new, synchronous=True)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class _MlflowKeys(dict[str, str]):
    """Maps each metric or config name to a key that mlflow accepts.

    mlflow uses a key as a file path, so `a` and `a/b` can't both be keys. The later of the two gets
    dots for its slashes, and a checksum as a suffix.
    """

    def __missing__(self, name: str) -> str:
        parts = name.encode(errors="replace")[:200].decode(errors="ignore").split("/")
        key = "/".join(re.sub(r"[^\w.\- :]|^\.+|^$", "_", part) for part in parts)
        path = f"{key}/"
        if any(path.startswith(f"{k}/") or k.startswith(path) for k in self.values()):
            key = f"{key.replace('/', '.')}-{crc32(ascii(name).encode()):08x}"
        self[name] = key
        return key


connect = MlflowTracker
