"""Loads the native module, picks a back end for a device and calls its kernels."""

import functools
import importlib
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch  # before the native module, so that both use torch's OpenMP runtime
from torch import Tensor

try:
    _C: Any = importlib.import_module("cibext._C")
except ModuleNotFoundError as error:
    raise ImportError(
        f"cibext's kernels are not built in {os.path.dirname(os.path.dirname(__file__))}. If that is a source "
        "checkout, run `pip install -e .` in it, or start Python in another folder to use an installed copy."
    ) from error

# The DType enum of csrc/common/kernels.h.
_DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.float64: 4}
_DTYPES |= dict.fromkeys((torch.bool, torch.uint8, torch.int8), 5) | dict.fromkeys((torch.int16, torch.uint16), 6)
_DTYPES |= dict.fromkeys((torch.int32, torch.uint32), 7) | dict.fromkeys((torch.int64, torch.uint64), 8)

AMD: bool = getattr(_C, "amd", False)
CPU_ISAS = [name for name in ("baseline", "avx2", "avx512") if hasattr(_C, name)]
_cpu_isa = os.environ.get("CIBEXT_CPU_ISA", "").strip().lower() or CPU_ISAS[-1]
if _cpu_isa not in CPU_ISAS:
    raise ValueError(f"CIBEXT_CPU_ISA is {_cpu_isa!r}, but this processor can run only {', '.join(CPU_ISAS)}")
_cpu = getattr(_C, _cpu_isa)
_emulator: ModuleType | None = None


def build_info() -> dict[str, Any]:
    """What was built and what is in use.

    `cuda_archs` lists the GPU architectures, as in TORCH_CUDA_ARCH_LIST, and is empty for a CPU-only build.
    `cuda_version` is the toolkit's, or None. `cpu_isa` is the instruction set in use, one of `cpu_isas`, those that
    this processor can run. `openmp` says whether the CPU kernels are threaded, and `compiler` what compiled them.

    >>> build_info()["cpu_isa"] in ("baseline", "avx2", "avx512")
    True
    """
    return {
        "cuda_archs": _C.cuda_archs.split(),
        "cuda_version": _C.cuda_version if _C.cuda_archs else None,
        "cpu_isa": _cpu_isa,
        "cpu_isas": list(CPU_ISAS),
        "openmp": _C.openmp,
        "compiler": _C.compiler,
    }


def emulate(module: ModuleType) -> None:
    """For tests: send CPU tensors to the CUDA launchers of the emulator's module."""
    global _emulator
    _emulator = module.cuda


@functools.cache
def _cuda(index: int) -> Any:
    reason = _C.cuda.unusable_reason(index) if _C.cuda_archs else "it was built without CUDA kernels"
    if reason is None:
        return _C.cuda
    arch = "{}.{}".format(*torch.cuda.get_device_capability(index))
    raise RuntimeError(
        f"cibext cannot run on cuda:{index}: {reason} (built for: {_C.cuda_archs or 'the CPU only'}). "
        "With an nvcc that your driver supports on PATH, run this in the source checkout: "
        f'CIBEXT_CUDA=1 TORCH_CUDA_ARCH_LIST="{arch}" pip install --force-reinstall --no-deps --no-cache-dir .'
    )


def launch(kernel: str, device: torch.device, fields: Sequence[Any]) -> None:
    """Runs a kernel of csrc/common/kernels.h; `fields` are the members of its struct, in order."""
    views = [(x.data_ptr(), _DTYPES[x.dtype], x.shape, x.stride()) if isinstance(x, Tensor) else x for x in fields]
    kind = device.type
    if kind == "cpu" and _emulator is None:
        getattr(_cpu, kernel)(views, torch.get_num_threads(), 0, 0, None)
        return

    scratch = []

    def allocate(size: int) -> int:
        scratch.append(torch.empty(size, dtype=torch.uint8, device=device))
        return scratch[-1].data_ptr()

    if kind == "cpu":
        getattr(_emulator, kernel)(views, 1, 0, 0, allocate)
    elif kind == "cuda":
        stream = torch.cuda.current_stream(device).cuda_stream
        getattr(_cuda(device.index), kernel)(views, 1, device.index, stream, allocate)
    else:
        raise ValueError(f"torch.ops.cibext has no {kind} kernels; the functions in cibext run on any device")
