"""A trainer rank's side of saving and loading checkpoints. The driver calls it as `rank.saver`.

A rank that can reach the run folder reads and writes its own files there. The files of any other
rank travel through the store. driver/rank_files.py is the driver's side.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from roll.config.schema import Config
from roll.errors import RunError, summary_of
from roll.monitor.tracing import tracer
from roll.storage.checkpoints import Checkpoints, checksum
from roll.storage.files import Files
from roll.storage.probe import Probe
from roll.storage.slices import Index, Slice
from roll.training.checkpoint_state import CheckpointState, StateFile
from roll.training.engines.base import Engine
from roll.training.ranks import Ranks
from roll.types import FileChunk

_MAX_MEMORY_PERCENT = 85  # of the node's memory. Ray kills workers at 95%


@dataclass
class CheckpointSaver:
    _config: Config
    _state: CheckpointState
    _engine: Engine
    _ranks: Ranks
    _onload: Callable[[], None]  # brings the optimiser's state back to a shared GPU
    _offload: Callable[[], None]

    def __post_init__(self) -> None:
        self._state.attach(self._engine.masters, self._ranks)
        self._folder: Checkpoints | None = None  # None if this rank can't reach the run folder
        self._unwritten = deque[StateFile]()
        self._writer: threading.Thread | None = None
        # Only the optimiser's step changes the state, so a save needs no copy until then.
        self._engine.optimizer.register_step_pre_hook(lambda *_: self.copy_unwritten())

    def connect(self, probe: Probe) -> bool:
        """Returns whether this rank will read and write the run folder itself."""
        files = probe.succeeds() and Files(probe.url, self._config.stall_timeout, is_progress=True)
        self._folder = Checkpoints(files) if files else None
        return bool(files)

    # Saving

    def begin_save(self, step: int) -> Index:
        """Starts to save the present state, and returns what this rank's files will hold."""
        self._onload()
        try:
            files = self._state.to_files()
            for file in files if self._config.colocated else []:
                file.copy()  # a view would keep the GPU's memory from the samplers
        finally:
            self._offload()
        self._unwritten = deque(files)
        self._error: Exception | None = None
        self._is_abandoned = False
        if self._folder:
            arguments = (self._folder, step, self._unwritten)
            self._writer = threading.Thread(target=self._write, args=arguments, daemon=True)
            self._writer.start()
        return {file.name: file.slices for file in files}

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def next_file(self) -> FileChunk:
        """Returns the next file for the store to write, if this rank can't write it itself."""
        file = self._unwritten.popleft()
        data: Any = np.frombuffer(file.encode(), np.uint8)  # Ray would copy bytes once more
        return file.name, data

    def copy_unwritten(self) -> None:
        """Copies what a save has yet to write to host memory, so that the state may change.

        If host memory runs short, waits until the rest is written instead.
        """
        if not (views := [file for file in list(self._unwritten) if not file.is_copied]):
            return
        with tracer.span("save", call="saver.copy_unwritten"):
            for file in reversed(views):  # the writer works from the other end
                if self._writer and psutil.virtual_memory().percent > _MAX_MEMORY_PERCENT:
                    self._writer.join()
                    return
                file.copy()

    def abandon(self) -> None:
        """Ends any save in progress. Waits until the file that is being written is closed."""
        self._is_abandoned = True
        if self._writer:
            self._writer.join()
        self._unwritten.clear()

    def _write(self, folder: Checkpoints, step: int, files: deque[StateFile]) -> None:
        checksums = {}
        try:
            while files:
                if self._is_abandoned:
                    return
                name, data = files[0].name, files[0].encode()
                files.popleft()  # only now, or `copy_unwritten` could miss a file in mid-copy
                checksums[name] = folder.write(step, name, data)
                del data  # before the next file is encoded
            folder.write_receipt(step, self._ranks.index, checksums)
        except Exception as error:
            failure = RunError(f"Can't save step {step}: {summary_of(error)}")
            self._error = error if isinstance(error, RunError) else failure
            files.clear()

    # Loading

    def begin_load(self, index: Index) -> list[str]:
        """Returns the names of the files that hold a part of this rank's shard."""
        self._state.forget_decoded()
        overlaps = {file: [*map(self._state.overlap, slices)] for file, slices in index.items()}
        return [file for file, parts in overlaps.items() if any(parts) or not parts]

    def read_file(self, step: int, name: str, expected: str, slices: list[Slice]) -> bool:
        """Like `take_file`, for a rank that can reach the run folder."""
        assert self._folder
        try:
            data = self._folder.read(step, name)
        except OSError as error:  # the driver has seen the file, so this is no sign of damage
            raise RunError(f"Rank {self._ranks.index} can't read {name}: {error}") from None
        return self.take_file(data, expected, slices)

    def take_file(self, data: bytes, expected: str, slices: list[Slice]) -> bool:
        """Keeps this rank's part of a file. Returns False if its checksum is not `expected`."""
        if is_intact := checksum(data) == expected:
            self._state.decode(data, slices)
        return is_intact

    def end_load(self) -> None:
        """Gives the engine the state that was read. Until now, a load has changed nothing."""
        self._onload()
        self._state.load_decoded()
        self._offload()
