"""Runs a trainer rank or a sampler at its largest load, and counts its live tensors' bytes."""

import random
import weakref

import torch
from batches import Trainer, sample
from tiny import replies_to
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from roll.cluster.rendezvous import Rank
from roll.samplers.torch.sampler import TorchSampler
from roll.types import Request


class Allocations(TorchDispatchMode):
    """Finds the peak size of all storages that torch's operators have touched and that are alive.

    Unlike a process's resident memory, this figure is the same in every run.
    """

    def __init__(self):
        super().__init__()
        self.peak, self._total, self._sizes = 0, 0, {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves((args, result)):
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.is_sparse_csr:
                continue
            if tensor.is_mkldnn:  # a packed weight, which has no storage
                self._note(tensor, tensor.numel() * tensor.element_size())
            else:
                self._note(tensor.untyped_storage(), tensor.untyped_storage().nbytes())
        self.peak = max(self.peak, self._total)
        return result

    def _note(self, storage, size):
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = size
            self._total += size
            weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key):
        self._total -= self._sizes.pop(key)


def train_on_full_packs(config, model_dir, rank=None):
    """Takes two steps, since Adam allocates its state in the first. The second has two packs."""
    trainer, length = Trainer(config, model_dir, rank or Rank()), config.rollout.max_context
    per_pack = max(1, config.trainer.pack_tokens // length) * config.trainer.workers
    try:
        trainer.update([sample([5, 6, 7], (1, 2, 1.0))], 1)
        full = [sample(_ids(seed, length), (1, length - 1, 1.0)) for seed in range(2 * per_pack)]
        trainer.update(full, 2)
    finally:
        trainer.close()


def sample_full_contexts(config, model_dir):
    sampler, [env] = TorchSampler(config, model_dir), config.envs.values()
    sampler.use_own_weights()
    prompts = [
        _ids(seed, config.rollout.max_context - 8)
        for seed in range(env.groups * config.rollout.group_size)
    ]
    settings = {"max_new_tokens": 8, "temperature": 1.0, "seed": 0, "stop_ids": frozenset()}
    replies_to(sampler, {n: Request(prompt=ids, **settings) for n, ids in enumerate(prompts)})


def _ids(seed, length):
    return tuple(random.Random(seed).choices(range(250), k=length))
