from typing import NamedTuple

import torch
import torch.distributed as dist


class Message(NamedTuple):
    tokens: int
    width: int
    dtype: torch.dtype
    device: torch.device


class AllReduce:
    def __init__(self, options, group, largest, kernels, roll_call):
        self.description = "gloo"
        self._g = group
        self._k = kernels

    def reduce(self, x):
        dist.all_reduce(x, group=self._g)
        return x

    def reduce_add_norm(self, x, *a):
        return self._k.add_norm(self.reduce(x), *a)

    def watch(self):
        return None

    def close(self):
        pass
