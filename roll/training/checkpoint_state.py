"""Converts between one rank's shard of the trainer's state and the files of a checkpoint.

The state is the trained weights and Adam's moments. It is stored by parameter name and position
(see storage/slices.py), so a checkpoint depends on neither the engine nor the number of ranks.
"""

import threading
from dataclasses import dataclass, field

import torch
from safetensors.torch import load, save
from torch import Tensor

from roll.errors import RunError
from roll.storage.slices import Slice, split_by_slice
from roll.training.engines.base import Masters
from roll.training.policy import Policy
from roll.training.ranks import Ranks

_WEIGHTS_PER_FILE = 2**23  # about 100 MB, with Adam's moments


@dataclass
class StateFile:
    """A file that is yet to be written. Until `copy`, its tensors are views of the live state."""

    name: str
    slices: list[Slice] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    is_copied: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def copy(self) -> None:
        """Copies the tensors to host memory, once, whichever thread asks first."""
        with self._lock:
            if not self.is_copied:
                self.tensors = {key: t.to("cpu", copy=True) for key, t in self.tensors.items()}
                self.is_copied = True

    def encode(self) -> bytes:
        """Returns the file's content, and frees the tensors."""
        # Until `is_copied` is set, the optimiser's step calls `copy`, which waits for this lock.
        with self._lock:
            # Parameters may share Adam's step count, and safetensors refuses shared tensors.
            data = save({key: t.to("cpu", copy=not t.ndim) for key, t in self.tensors.items()})
            self.tensors, self.is_copied = {}, True
        return data


class CheckpointState:
    """Must be created before ZeRO shards the parameters, since it records their full shapes."""

    def __init__(self, policy: Policy) -> None:
        # These prefixes are stored in checkpoints, so they must not change.
        modules_by_prefix = {"model": policy.model, "value_head": policy.value_head}
        self._parameters = {
            name: parameter
            for prefix, module in modules_by_prefix.items()
            if module is not None
            for name, parameter in module.named_parameters(prefix)
            if parameter.requires_grad
        }
        self._shapes = {name: tuple(p.shape) for name, p in self._parameters.items()}
        for parameter in self._parameters.values():
            parameter.data = parameter.data.contiguous()  # a shard is a flat view
        self._decoded: list[tuple[Slice, dict[str, Tensor]]] = []

    def attach(self, masters: Masters, ranks: Ranks) -> None:
        """Records which slice of each parameter this rank holds. Offloading hides that later."""
        self._masters, self._ranks = masters, ranks
        self._own: dict[str, Slice] = {}
        for name, parameter in self._parameters.items():
            start, state = masters.shard(parameter)
            stop = start + len(state["weight"])
            self._own[name] = Slice(name, self._shapes[name], start, stop)

    def to_files(self) -> list[StateFile]:
        """Divides this rank's shard among files of bounded size. Nothing is copied yet."""
        files, room, ranks = list[StateFile](), 0, self._ranks
        for name, own in self._own.items():
            start, state = own.start, self._masters.shard(self._parameters[name]).state
            while start < own.stop:
                if not room:
                    number = len(files) * ranks.count + ranks.index
                    files.append(StateFile(f"trainer-{number:04d}.safetensors"))
                    room = _WEIGHTS_PER_FILE
                part = own._replace(start=start, stop=min(own.stop, start + room))
                files[-1].slices.append(part)
                files[-1].tensors |= {f"{name}/{k}": t for k, t in _cut(state, own, part).items()}
                start, room = part.stop, room - (part.stop - part.start)
        return files

    def overlap(self, stored: Slice) -> Slice | None:
        """Returns this rank's part of a stored slice. Raises RunError if it is another model's."""
        if self._shapes.get(stored.name) != stored.shape:
            raise RunError(f"The checkpoint's {stored.name} doesn't fit the model in model.path")
        own = self._own[stored.name]
        start, stop = max(own.start, stored.start), min(own.stop, stored.stop)
        return own._replace(start=start, stop=stop) if start < stop else None

    def decode(self, data: bytes, slices: list[Slice]) -> None:
        """Keeps this rank's part of a file in host memory, for `load_decoded`."""
        for stored, state in split_by_slice(load(bytes(data)), slices):
            if part := self.overlap(stored):
                cut = _cut(state, stored, part)
                if part != stored:  # a view would keep the other ranks' parts in memory
                    cut = {key: tensor.clone() for key, tensor in cut.items()}
                self._decoded.append((part, cut))

    def forget_decoded(self) -> None:
        self._decoded = []

    @torch.no_grad()
    def load_decoded(self) -> None:
        """Moves the decoded slices into the engine. Every rank must call this."""
        steps = {part.name: float(s["step"]) for part, s in self._decoded if "step" in s}
        steps = {name: step for each in self._ranks.gather(steps) for name, step in each.items()}
        self._masters.create_moments({self._parameters[name]: steps[name] for name in steps})
        while self._decoded:
            part, state = self._decoded.pop()
            shard = self._masters.shard(self._parameters[part.name]).state
            targets = _cut(shard, self._own[part.name], part)
            for key in state.keys() - {"step"}:
                targets[key].copy_(state[key])
        self._masters.spread_shards()


def _cut(state: dict[str, Tensor], whole: Slice, part: Slice) -> dict[str, Tensor]:
    """Returns flat views of `part`, given the state of a slice that contains it."""
    span = slice(part.start - whole.start, part.stop - whole.start)
    return {key: t if key == "step" else t.view(-1)[span] for key, t in state.items()}
