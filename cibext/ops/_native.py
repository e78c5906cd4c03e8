"""Loads the native module, picks a back end for a device and calls its kernels."""

import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch  # before the native module, so that both use torch's OpenMP runtime

from cibext import _nvidia, _torch
from cibext.ops._spec import Kernel, Values

try:
    _C: Any = importlib.import_module("cibext._C")
except ModuleNotFoundError as error:
    raise ImportError(
        f"cibext's kernels are not built in {os.path.dirname(os.path.dirname(__file__))}. If that is a source "
        "checkout, run `pip install -e .` in it, or start Python in another folder to use an installed copy."
    ) from error

_CPU = torch.device("cpu")

signature = _C.signature
AMD: bool = getattr(_C, "amd", False)
CPU_ISAS = [name for name in ("baseline", "avx2", "avx512") if hasattr(_C, name)]
if not CPU_ISAS:
    raise ImportError("cibext was built with CIBEXT_NATIVE=1 on a later processor than this one: build it again here.")
_cpu_isa = os.environ.get("CIBEXT_CPU_ISA", "").strip().lower() or CPU_ISAS[-1]
if _cpu_isa not in CPU_ISAS:
    raise ValueError(f"CIBEXT_CPU_ISA is {_cpu_isa!r}, but this processor can run only {', '.join(CPU_ISAS)}")
_cpu = getattr(_C, _cpu_isa)
_emulator: ModuleType | None = None
REFERENCE = os.environ.get("CIBEXT_REFERENCE", "").strip() not in ("", "0")
# During a trial: the number of multiprocessors that CUDA kernels plan for, or REAL_CPU, which bypasses the emulator.
planning_for: ContextVar[int | None] = ContextVar("planning_for", default=None)
REAL_CPU = -1


def build_info() -> dict[str, Any]:
    """Report how the native extension was built, and which CPU instruction set it is using.

    The returned dict has these keys:

    - `cuda_archs`: the GPU architectures, written as in `TORCH_CUDA_ARCH_LIST`. It is empty for a CPU-only build.
    - `cuda_version`: the version of the CUDA toolkit, or None.
    - `cpu_isas`: the instruction sets that were built and that this processor can run.
    - `cpu_isa`: the one of those that is in use.
    - `openmp`: whether the CPU kernels are multithreaded.
    - `compiler`: the compiler that built them.

    Examples:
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


def is_native(x: torch.Tensor) -> bool:
    """Whether there are kernels for its device. If not, the PyTorch reference runs."""
    if REFERENCE or x.is_cpu:
        return not REFERENCE
    if x.is_cuda and torch.version.hip:  # ROCm's tensors say that they are CUDA
        if not torch.compiler.is_compiling():  # a warning would break the graph
            _announce_rocm()
        return False
    return x.is_cuda


@contextmanager
def planning(multiprocessors: int) -> Iterator[None]:
    token = planning_for.set(multiprocessors)
    try:
        yield
    finally:
        planning_for.reset(token)


def is_card(device: torch.device) -> bool:
    return device.type == "cuda" or _emulator is not None


@functools.cache
def _announce_rocm() -> None:
    warnings.warn(
        "cibext has no kernels for ROCm, so it runs its ops in plain PyTorch on this GPU. They compute the same, but "
        "take more time and memory.",
        stacklevel=1,
    )


@functools.cache
def cuda_kernels(index: int) -> Any:
    if torch.version.hip:
        raise ValueError("torch.ops.cibext has no ROCm kernels; the functions in cibext run on any device")
    reason = _C.cuda.unusable_reason(index) if _C.cuda_archs else "it was built without CUDA kernels"
    if reason is None:
        return _C.cuda
    capability = torch.cuda.get_device_capability(index)
    if capability < _nvidia.LEAST_CAPABILITY:
        raise RuntimeError(
            f"cibext cannot run on cuda:{index}: its kernels {_nvidia.TOO_OLD}, and this card has "
            f"{_nvidia.dotted(capability)}. Set CIBEXT_REFERENCE=1 to run plain PyTorch."
        )
    driver = _nvidia.find_driver()
    raise RuntimeError(
        f"cibext cannot run on cuda:{index}: {reason} (built for: {_C.cuda_archs or 'the CPU only'}). "
        f"To mend it, run: {_nvidia.mend([capability, *(driver.cards if driver else [])], driver)}"
    )


@functools.cache
def _allocator(device: torch.device) -> Any:
    return functools.partial(torch.empty, dtype=torch.uint8, device=device)


def launch(name: str, values: Values, device: torch.device) -> None:
    """Runs a kernel of csrc/common/kernels.h."""
    if device == _CPU and (_emulator is None or planning_for.get() == REAL_CPU):
        getattr(_cpu, name)(values, torch.get_num_threads(), 0, 0, None)
    elif device.type == "cuda":
        index = device.index
        getattr(cuda_kernels(index), name)(
            values, planning_for.get() or 0, index, _torch.cuda_stream(index), _allocator(device)
        )
    elif device == _CPU:
        getattr(_emulator, name)(values, planning_for.get() or 0, 0, 0, _allocator(device))
    else:
        raise ValueError(f"torch.ops.cibext has no {device.type} kernels; the functions in cibext run on any device")


def run(name: str, device: torch.device, **values: Any) -> None:
    """`launch` without a plan."""
    launch(name, values | {"layouts": {}, "any_length": frozenset()}, device)


def kernel(name: str) -> Kernel:
    return functools.partial(launch, name)
