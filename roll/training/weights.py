"""Reads the trained weights out under the model's own names, one bucket at a time."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from roll.model.loading import save_model
from roll.training.engine import Engine

_BUCKET_BYTES = 2**26  # so that no GPU holds a second whole copy, or under ZeRO-3 a first


class Weights:
    """Made from the model as it was loaded, before an adapter renames it or ZeRO shards it."""

    def __init__(self, model: Any) -> None:
        self.adapter: Any = None
        self._parameters = dict(model.named_parameters())
        first = {parameter: name for name, parameter in self._parameters.items()}
        state = model.state_dict(keep_vars=True)
        self._names = {name: first[tensor] for name, tensor in state.items() if tensor in first}
        self._buffers = {name: t.clone() for name, t in state.items() if t not in first}
        buckets: dict[int, list[str]] = defaultdict(list)
        size = 0
        for name, parameter in self._parameters.items():
            size += parameter.nbytes
            buckets[size // _BUCKET_BYTES].append(name)
        self.buckets = list(buckets.values())

    @torch.no_grad()
    def read(self, engine: Engine, names: list[str], keep: bool) -> dict[str, Tensor]:
        """Every rank must call this, but only one needs to keep the result."""
        layers = self.adapter.layers if self.adapter else {}
        needed = {self._parameters[name]: None for name in names}
        needed |= {p: None for name in names if name in layers for p in layers[name].parameters()}
        with engine.gathered(list(needed)):
            return {
                name: (self.adapter.merged(name) if name in layers else self._parameters[name])
                .detach()
                .cpu()
                for name in names * keep
            }

    def save(self, engine: Engine, source_dir: str, folder: Path | None) -> None:
        """Every rank must call this, and one with a folder."""
        tensors: dict[str, Tensor] = {}
        for names in self.buckets:
            tensors |= self.read(engine, names, keep=bool(folder))
        if folder:
            state = {name: tensors[tied] for name, tied in self._names.items()} | self._buffers
            save_model(source_dir, state, folder / "model")
        if self.adapter:
            parameters = self.adapter.parameters()
            with engine.gathered(list(parameters.values())):
                own = {name: p.detach().cpu().clone() for name, p in parameters.items()}
            if folder:
                self.adapter.save(own, folder / "adapter")
