"""Counting, on a CPU, the calls that would make a GPU's host wait, and those that would be launches."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        by_mask = name.startswith("index") and isinstance(args[1], (list, tuple))
        by_mask = by_mask and any(index is not None and index.dtype == torch.bool for index in args[1])
        sized_by_data = name == "repeat_interleave" and (kwargs or {}).get("output_size") is None
        self.count += name in _READS or by_mask or sized_by_data
        return func(*args, **kwargs or {})


class Ops(TorchDispatchMode):
    """The names of torch's own ops that compute."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not func.is_view and "empty" not in func.name():
            self.names.append(func.name())
        return func(*args, **kwargs or {})


@contextmanager
def counting_waits():
    counter, tolist = _Counter(), torch.Tensor.tolist

    def counted(tensor):
        counter.count += 1
        return tolist(tensor)

    with counter, mock.patch.object(torch.Tensor, "tolist", counted):
        yield counter
