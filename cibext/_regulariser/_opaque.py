"""Running a method outside a compiled graph without breaking the graph: the compiler sees one opaque op."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys = itertools.count()


def register(owner: object) -> int:
    """The key by which `call` finds `owner`. A copy or an unpickled object needs a new one."""
    _owners[key := next(_keys)] = owner
    return key


def call(key: int, method: str, name: str, inputs: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    """`owner.<method>(name, *inputs)`, whose results have the shapes of `like`, and no gradient."""
    sizes = [x.numel() for x in like]
    flat = torch.ops.cibext.run_eagerly(key, method, name, [x if x is None else x.detach() for x in inputs], sum(sizes))
    return [part.view(x.shape) for part, x in zip(flat.split(sizes), like, strict=True)]


def _run(key: int, method: str, name: str, inputs: list[Any], size: int) -> Tensor:
    with torch.inference_mode(False), _torch.without_autocast():  # the first switches autograd back on
        results = getattr(_owners[key], method)(name, *inputs)
    return torch.cat([x.flatten() for x in results], out=_empty(key, method, name, inputs, size))


def _empty(key: int, method: str, name: str, inputs: list[Any], size: int) -> Tensor:
    return inputs[0].new_empty(size, dtype=torch.promote_types(inputs[0].dtype, torch.float32))


_library = torch.library.Library("cibext", "FRAGMENT")
_library.define(
    "run_eagerly(int key, str method, str name, Tensor?[] inputs, SymInt size) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("run_eagerly", _run, "CompositeExplicitAutograd")
torch.library.register_fake("cibext::run_eagerly", _empty, lib=_library)
