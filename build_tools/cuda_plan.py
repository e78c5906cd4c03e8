"""Decides whether to build the CUDA kernels, with which nvcc and for which GPUs. docs/building.md has the rules.

The build back end asks `requirements` what to download. CMake then runs this file, which prints the plan as JSON.
"""

import importlib.util
import json
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from cibext import _nvidia as nvidia
else:  # not through the package, which is not built yet
    _spec = importlib.util.spec_from_file_location("_nvidia", Path(__file__).resolve().parents[1] / "cibext/_nvidia.py")
    nvidia = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(nvidia)

_DEFAULT = "7.5 8.0 9.0+PTX"
# The names that torch.utils.cpp_extension accepts.
_FAMILIES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
_WHEELS = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-runtime", "nvidia-cuda-cccl")
_WHEEL_TARGETS = "7.5 8.0 8.6 8.7 8.8 8.9 9.0 10.0 10.3 11.0 12.0 12.1"
_OR_CPU = "To build for the CPU alone, set CIBEXT_CUDA=0."
_OR_CUDA_12 = f"CUDA 12's compiler: run `{nvidia.GET_CUDA_12}`, and build again with {nvidia.USE_CUDA_12}."


class Plan(NamedTuple):
    nvcc: "nvidia.Nvcc | None"  # None for a CPU-only build. Without a path, it is that of NVIDIA's wheels.
    archs: "list[nvidia.Arch]"
    status: str
    warnings: list[str]


def decide() -> Plan:
    """Raises ValueError, with what to do, where the result could not run on this machine's GPU."""
    switch = os.environ.get("CIBEXT_CUDA", "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"CIBEXT_CUDA must be 0 or 1, not '{switch}'.")
    if switch == "0":
        return Plan(None, [], "CPU-only build, because CIBEXT_CUDA=0", [])
    driver, nvcc = nvidia.find_driver(), nvidia.find_nvcc()
    listed = re.findall(r"[^\s,;]+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    wanted, warnings = switch == "1" or driver is not None or bool(listed), []
    if not wanted and nvcc is None:
        why = "CPU-only build, because nvcc was not found, nor an NVIDIA driver"
        return Plan(None, [], why, [f"{why}. To build for another machine's GPU, name it in TORCH_CUDA_ARCH_LIST."])
    if not wanted and os.environ.get("CIBEXT_NATIVE") == "1":
        return Plan(None, [], "CPU-only build, because CIBEXT_NATIVE=1 and there is no NVIDIA driver", [])
    if nvcc and nvcc.cuda < nvidia.LEAST_TOOLKIT:
        old = f"The CUDA kernels need CUDA 11.8 or later, and {nvcc.path} is {nvidia.dotted(nvcc.cuda)}."
        if not wanted or os.environ.get("CUDACXX"):
            raise ValueError(f"{old} For NVIDIA's compiler wheels, set CIBEXT_CUDA=1 and no CUDACXX. {_OR_CPU}")
        nvcc, warnings = None, [f"{old} NVIDIA's compiler wheels are used instead."]
    nvcc = nvcc or _nvcc_of_wheels()
    if driver and driver.cards and max(driver.cards) < nvidia.LEAST_CAPABILITY:
        cards = nvidia.dotted(*sorted(set(driver.cards)))
        raise ValueError(f"The CUDA kernels {nvidia.TOO_OLD}, and this machine's GPU has {cards}. {_OR_CPU}")
    if driver and (problem := nvidia.driver_problem(driver, nvcc.cuda)):
        source = f"{nvcc.path} is" if nvcc.path else "No usable nvcc was found, and NVIDIA's compiler wheels are"
        problem = f"{source} CUDA {nvidia.dotted(nvcc.cuda)}. {problem}."
        if driver.cards or not listed:  # else it is a build for other machines
            other = f", or {_OR_CUDA_12}" if driver.cuda[0] == 12 else "."
            raise ValueError(f"{problem} Install that driver{other} {_OR_CPU}")
        warnings.append(problem)
    archs = _architectures(listed, driver, nvcc, warnings)
    return Plan(nvcc, archs, f"CUDA kernels for {' '.join(map(str, archs))}", warnings)


def requirements() -> list[str]:
    """What the build needs beyond the list in pyproject.toml."""
    nvcc = decide().nvcc
    return [f"{name}=={nvidia.dotted(nvcc.cuda)}.*" for name in _WHEELS] if nvcc and not nvcc.path else []


def _nvcc_of_wheels() -> "nvidia.Nvcc":
    # Every driver from 580 on reads the PTX of 13.0. But before 13.2, CUDA's headers clash with glibc 2.42's rsqrt.
    glibc = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
    targets = [nvidia.Arch.parse(text).capability for text in _WHEEL_TARGETS.split()]
    return nvidia.Nvcc("", (13, 2) if glibc >= (2, 42) else (13, 0), targets)


def _architectures(
    listed: list[str], driver: "nvidia.Driver | None", nvcc: "nvidia.Nvcc", warnings: list[str]
) -> "list[nvidia.Arch]":
    own = nvidia.archs_for(driver.cards, nvcc) if driver and driver.cards else []
    asked = [] if listed else own or _parse(_DEFAULT)
    for entry in listed:
        if entry != "native":
            asked += _parse(entry)
        elif own:
            asked += [*own[:-1], own[-1]._replace(ptx=True)]
        else:
            asked += _parse(_DEFAULT)
            warnings.append(f"TORCH_CUDA_ARCH_LIST has 'native', but no GPU is visible. It stands for {_DEFAULT}.")
    targets = [target for target in nvcc.targets if target >= nvidia.LEAST_CAPABILITY]
    archs = [arch for arch in dict.fromkeys(asked) if arch.capability in targets]
    dropped = " ".join(str(arch) for arch in dict.fromkeys(asked) if arch not in archs)
    limits = (
        f"The CUDA kernels {nvidia.TOO_OLD}, and nvcc {nvidia.dotted(nvcc.cuda)} can build them for "
        f"{nvidia.dotted(*targets)}."
    )
    if driver and (cards := nvidia.uncovered(driver, nvcc.cuda, archs)):
        gpu = f"this machine's GPU, of compute capability {nvidia.dotted(*cards)}"
        if cards[0] < targets[0]:
            raise ValueError(f"Nothing can be built for {gpu}. {limits} Install {_OR_CUDA_12} {_OR_CPU}")
        raise ValueError(
            f"TORCH_CUDA_ARCH_LIST leaves {' '.join(map(str, archs)) or 'nothing'} to build, which does not cover "
            f"{gpu}. Unset it. To build for another machine, hide the GPU with CUDA_VISIBLE_DEVICES=."
        )
    if not archs:
        raise ValueError(
            f"Nothing in TORCH_CUDA_ARCH_LIST is left: cannot build for {dropped}. {limits} Change the list, or "
            f"point CUDA_HOME at another toolkit. {_OR_CPU}"
        )
    if dropped:
        warnings.append(f"Leaving out {dropped}. {limits}")
    return archs


def _parse(entry: str) -> "list[nvidia.Arch]":
    name = entry.removesuffix("+PTX")
    archs = [nvidia.Arch.parse(text) for text in _FAMILIES.get(name, entry).split()]
    return [*archs[:-1], archs[-1]._replace(ptx=True)] if name != entry else archs


def _installed_wheels() -> Path:
    """The folder that the wheels share, with bin/nvcc in it."""
    try:
        nvcc, *_ = (metadata.distribution(name) for name in _WHEELS)
    except metadata.PackageNotFoundError:
        wheels = " ".join(f'"{requirement}"' for requirement in requirements())
        raise ValueError(
            "CUDA is wanted, but nvcc was not found. This build does not install its own requirements, so run "
            f"`pip install {wheels}` first, or point CUDA_HOME at a toolkit. {_OR_CPU}"
        ) from None
    return Path(str(nvcc.locate_file("nvidia/cu13")))


def for_cmake() -> dict[str, str]:
    """Lists are joined with semicolons, which is CMake's way."""
    plan = decide()
    wheels = _installed_wheels() if plan.nvcc and not plan.nvcc.path else None
    targets = [
        f"{arch.capability[0]}{arch.capability[1]}{arch.variant}-{kind}"
        for arch in plan.archs
        for kind in ("real", "virtual")[: 1 + arch.ptx]
    ]
    return {
        "nvcc": str(wheels / "bin/nvcc") if wheels else plan.nvcc.path if plan.nvcc else "",
        "libraries": str(wheels / "lib") if wheels else "",
        "archs": ";".join(map(str, plan.archs)),
        "targets": ";".join(dict.fromkeys(targets)),
        "status": plan.status,
        "warnings": "\n".join(plan.warnings),
    }


if __name__ == "__main__":
    try:
        print(json.dumps(for_cmake()))
    except ValueError as error:
        sys.exit(str(error))
