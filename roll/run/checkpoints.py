"""A checkpoint is a folder of files, which counts once a manifest lists their checksums."""

import json
import logging
import re
from hashlib import sha256
from typing import Any

from roll.errors import ConfigError
from roll.records import Chunk
from roll.run.files import Files

log = logging.getLogger(__name__)

FORMAT = 1  # of the run folder and its checkpoints
_MANIFEST = "manifest.json"


class Checkpoints:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._sums: dict[str, str] = {}

    def add(self, step: int, chunk: Chunk) -> None:
        name, data = chunk
        self._files.write(f"{_folder(step)}/{name}", data)
        self._sums[name] = sha256(data).hexdigest()

    def commit(self, step: int, keep: int) -> None:
        self.add(step, ("metrics.jsonl", self._files.read("metrics.jsonl")))
        manifest, self._sums = {"format": FORMAT, "step": step, "files": self._sums}, {}
        text = json.dumps(manifest | {"sha256": _own_sum(manifest)}, indent=1)
        self._files.write(f"{_folder(step)}/{_MANIFEST}", text.encode())
        self._files.write("run.json", json.dumps({"format": FORMAT, "saved": True}).encode())
        for older in self._steps(_MANIFEST)[:-keep]:
            self._remove(older)

    def names(self, step: int) -> list[str]:
        return list(json.loads(self.read(step, _MANIFEST))["files"])

    def read(self, step: int, name: str) -> bytes:
        return self._files.read(f"{_folder(step)}/{name}")

    def last_whole(self) -> int | None:
        """Its step, or None for a run that never got to save."""
        for step in reversed(self._steps()):
            if not (damage := self._damage(step)):
                return step
            log.warning("%s is not whole: %s", _folder(step), damage)
        if self._steps(_MANIFEST) or json.loads(self._files.read("run.json")).get("saved"):
            raise ConfigError(
                f"output_dir: {self._files.url} has no whole checkpoint to continue from. "
                "To start again, choose another folder."
            )
        return None

    def rewind(self, step: int | None) -> None:
        """Drops what the run wrote after this checkpoint, since it will write that again."""
        files, last = self._files, -1 if step is None else step
        files.write("metrics.jsonl", b"" if step is None else self.read(step, "metrics.jsonl"))
        for name in files.names("episodes") + files.names("states"):
            found = re.fullmatch(r"\w+/\w+-(\d+)\.(?:jsonl|zip)(\.\d+\.partial)?", name)
            if found and (found[2] or int(found[1]) > last):
                files.remove(name)
        whole = self._steps(_MANIFEST)
        for other in self._steps():
            if other > last or other not in whole:
                self._remove(other)

    def _damage(self, step: int) -> str | None:
        """Other errors pass through: a network's failure must not cost a good checkpoint."""
        name = _MANIFEST
        try:
            manifest = json.loads(self.read(step, name))
            if manifest.pop("sha256") != _own_sum(manifest):
                return f"{name} has changed"
            check_format(manifest["format"], self._files)
            for name, expected in manifest["files"].items():
                if sha256(self.read(step, name)).hexdigest() != expected:
                    return f"{name} has changed"
        except FileNotFoundError:
            return f"{name} is missing"
        except (json.JSONDecodeError, UnicodeError, KeyError):
            return f"{name} has changed"
        return None

    def _steps(self, holding: str = ".*") -> list[int]:
        pattern = re.compile(rf"checkpoints/step-(\d+)/{holding}")
        matches = map(pattern.fullmatch, self._files.names("checkpoints"))
        return sorted({int(found[1]) for found in matches if found})

    def _remove(self, step: int) -> None:
        self._files.remove(f"{_folder(step)}/{_MANIFEST}")
        self._files.remove(_folder(step))


def check_format(version: int, files: Files) -> None:
    if version > FORMAT:
        raise ConfigError(
            f"output_dir: {files.url} has format {version}, and this version of roll reads up to "
            f"{FORMAT}. Upgrade roll."
        )


def _folder(step: int) -> str:
    return f"checkpoints/step-{step:06d}"


def _own_sum(manifest: dict[str, Any]) -> str:
    return sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
