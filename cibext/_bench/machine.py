"""The machine under a benchmark: what it is, its clock, its memory and its two ceilings."""

import ctypes
import os
import platform
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import cibext
from cibext._torch import exact_products as exact_products
from cibext.ops._dense import linear

_GLIBC = platform.libc_ver()[0] == "glibc"


def _proc(path: str, key: str) -> str:
    lines = Path("/proc", path).read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def _kib(path: str, key: str) -> int:
    return int(_proc(path, key).split()[0]) * 1024


def keep_freed_memory() -> None:
    """As with huge MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_: page faults would inflate the baselines."""
    if _GLIBC:
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def free_memory(device: torch.device) -> int:
    release_memory(device)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return _kib("meminfo", "MemAvailable") if _GLIBC else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def peak_memory(step: Callable[[], Any], device: torch.device) -> int | None:
    """The most bytes that one call adds, gradients and the kernels' own scratch included; None where unknown."""
    release_memory(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    if not _GLIBC:
        return None
    # Freed memory stays in the process, so what is resident afterwards is the peak.
    before = _kib("self/status", "VmRSS")
    step()
    return max(_kib("self/status", "VmRSS") - before, 0)


def seconds(step: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    """Wall-clock time per call, up to the end of the device's work."""
    wait = (lambda: torch.cuda.synchronize(device)) if device.type == "cuda" else (lambda: None)
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def cold_seconds(step: Callable[[], Any], device: torch.device, calls: int, captured: bool) -> float:
    """A GPU's median time for a call that starts with none of its data in the cache.

    A graph is launched while the cache is being overwritten, so only the device is timed. Any other call starts on an
    idle card, so that the host's work counts in full.
    """
    filler = torch.empty(5 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in events:
        filler.zero_()
        if not captured:
            torch.cuda.synchronize(device)
        start.record()
        step()
        end.record()
    torch.cuda.synchronize(device)
    return sorted(start.elapsed_time(end) for start, end in events)[calls // 2] / 1e3


def settled_seconds(step: Callable[[], Any], device: torch.device, calls: int) -> float:
    """`seconds`, taken again while the heap is still growing: touching new pages can cost more than the work."""
    for _ in range(4):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        taken = seconds(step, device, calls)
        if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 10_000 * taken * calls:
            break
    return taken


@exact_products()
def ceilings(device: torch.device) -> dict[str, float]:
    """Bytes read plus written per second by a copy too large for the cache, and float32 multiply-adds per second."""
    source = torch.rand(2**26, device=device)
    target = torch.empty_like(source)
    side, copies = (8192, 50) if device.type == "cuda" else (1536, 2)
    square = source[: side * side].view(side, side)
    copy = min(seconds(lambda: torch.neg(source, out=target), device, copies) for _ in range(5))
    product = min(seconds(lambda: linear(square, square, None), device) for _ in range(5))
    return {"bytes_per_second": 2 * source.nbytes / copy, "operations_per_second": side**3 / product}


def describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = (_proc("cpuinfo", "model name") if _GLIBC else "") or platform.machine()
    versions = {"cibext": cibext.__version__, "torch": str(torch.__version__), "python": platform.python_version()}
    where = {"device": device.type, "hardware": hardware, "threads": torch.get_num_threads()}
    return where | versions | cibext.build_info()
