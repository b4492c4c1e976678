"""The trainer's processes, as one of them sees the rest."""

import atexit
import os

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from roll.cluster.meeting import Rank
from roll.errors import ConfigError


class Ranks:
    def __init__(self, rank: Rank, count: int) -> None:
        self._rank, self.index, self.count = rank, rank.index, count

    def connect(self, device: torch.device) -> None:
        """torch has one default group, so runs in the driver keep it and use it again."""
        backend = "nccl" if device.type == "cuda" else "gloo"
        if dist.is_initialized():
            if (dist.get_world_size(), dist.get_backend()) != (self.count, backend):
                raise ConfigError(
                    "This process has another torch.distributed group, which DeepSpeed would use. "
                    "Set trainer.backend=torch, or cluster.remote_train=true."
                )
            return
        store: dist.Store = dist.HashStore()
        if self._rank.meeting:
            host, port, descriptor = self._rank.meeting
            first = self.index == 0
            store = dist.TCPStore(
                host, port, self.count, first, master_listen_fd=descriptor if first else None
            )
        # Both would choose by the host's name, which other nodes may not reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._rank.node for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        gpu = device if device.type == "cuda" else None
        dist.init_process_group(
            backend, store=store, rank=self.index, world_size=self.count, device_id=gpu
        )
        if self.count == 1:  # else NCCL warns. Several ranks end with Ray, and might wait here
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor
