"""This machine's NVIDIA driver and compiler, which GPU code fits them, and what to run when a build does not.

The build loads this file on its own, before torch is installed. So it imports only the standard library.
"""

import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

Version = tuple[int, int]  # of CUDA, or a compute capability

LEAST_CAPABILITY, LEAST_TOOLKIT = (7, 0), (11, 8)
TOO_OLD = "need compute capability 7.0 (Volta) or later"
_DRIVER_LIBRARY = "libcuda.so.1"
_LEAST_DRIVERS = {11: 520, 12: 525, 13: 580}  # by CUDA's major version
_TEGRA = {(7, 2), (8, 7), (10, 1)}  # they share no machine code with their neighbours
# NVIDIA's wheels of CUDA 12 have no nvcc.
_CUDA_12_HOME = "$HOME/cuda-12"
GET_CUDA_12 = f'conda create -y -p "{_CUDA_12_HOME}" -c conda-forge cuda-nvcc-impl=12.9'
USE_CUDA_12 = f'CUDA_HOME="{_CUDA_12_HOME}"'


class Driver(NamedTuple):
    cuda: Version  # the latest CUDA that it supports, as nvidia-smi shows
    cards: list[Version]  # the compute capability of each visible GPU


class Nvcc(NamedTuple):
    path: str
    cuda: Version
    targets: list[Version]  # the compute capabilities that it can build for


class Arch(NamedTuple):
    """An entry of TORCH_CUDA_ARCH_LIST."""

    capability: Version
    variant: str = ""  # "a" runs on that very capability alone, and "f" within its major version
    ptx: bool = False  # whether it comes with PTX, which a driver can compile for later cards

    @classmethod
    def parse(cls, text: str) -> "Arch":
        if not (found := re.fullmatch(r"([0-9]+)\.([0-9])([af]?)(\+PTX)?", text)):
            raise ValueError(f"TORCH_CUDA_ARCH_LIST has '{text}'; entries look like 8.0, 9.0+PTX, Hopper or native.")
        return cls((int(found[1]), int(found[2])), found[3], bool(found[4]))

    def __str__(self) -> str:
        return dotted(self.capability) + self.variant + "+PTX" * self.ptx

    def runs_on(self, card: Version, driver: Version, toolkit: Version) -> bool:
        if card <= self.capability or self.variant == "a":
            return card == self.capability
        if card[0] == self.capability[0] and not {card, self.capability} & _TEGRA:
            return True
        return self.ptx and not self.variant and driver >= toolkit  # a driver cannot read a later toolkit's PTX


def dotted(*versions: Version) -> str:
    return " ".join(f"{major}.{minor}" for major, minor in versions)


def find_driver() -> Driver | None:
    try:
        library = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        return 0 if getattr(library, function)(ctypes.byref(answer), *arguments) else answer.value

    if not (version := ask("cuDriverGetVersion")):
        return None  # the stub that toolkits ship for linking
    count = 0 if library.cuInit(0) else ask("cuDeviceGetCount")
    major, minor = 75, 76  # the attributes' numbers
    devices = [ask("cuDeviceGet", index) for index in range(count)]
    cards = [(ask("cuDeviceGetAttribute", major, each), ask("cuDeviceGetAttribute", minor, each)) for each in devices]
    return Driver((version // 1000, version % 1000 // 10), cards)


def find_nvcc() -> Nvcc | None:
    """The one in CUDACXX, or else in CUDA_HOME, or without either on PATH or in /usr/local/cuda."""
    if named := os.environ.get("CUDACXX", "").strip():
        path: str | None = shutil.which(named) or shlex.split(named)[0]  # CMake allows flags after the name
    elif home := os.environ.get("CUDA_HOME"):
        path = shutil.which("nvcc", path=os.path.join(home, "bin"))
    else:
        path = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not path:
        return None

    def ask(flag: str) -> str:
        return subprocess.run([path, flag], capture_output=True, text=True).stdout if shutil.which(path) else ""

    if not (release := re.search(r"release (\d+)\.(\d+)", ask("--version"))):
        raise ValueError(f"{path} is not a working nvcc. Correct or unset CUDACXX and CUDA_HOME.")
    targets = {divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", ask("--list-gpu-code"))}
    return Nvcc(path, (int(release[1]), int(release[2])), sorted(targets))


def driver_problem(driver: Driver, toolkit: Version) -> str | None:
    """Within a major version of CUDA, any driver runs any toolkit's machine code."""
    if toolkit[0] <= driver.cuda[0]:
        return None
    needed = f"driver {_LEAST_DRIVERS[toolkit[0]]} or later" if toolkit[0] in _LEAST_DRIVERS else "a later driver"
    return f"CUDA {toolkit[0]} needs {needed}, and this machine's supports only CUDA {dotted(driver.cuda)}"


def driver_for(card: Version, toolkit: Version, archs: Sequence[Arch]) -> str | None:
    """The driver that this code needs on that card, in words, or None if it cannot run there."""
    least = max(_LEAST_DRIVERS.get(toolkit[0], 580), 570 if card[0] >= 10 else 0)  # the first to know Blackwell
    if any(arch.runs_on(card, (0, 0), toolkit) for arch in archs):
        return f"driver {least} or later"
    by_ptx = f"a driver from {least} on that supports CUDA {dotted(toolkit)}, which compiles the kernels at first use"
    return by_ptx if any(arch.runs_on(card, toolkit, toolkit) for arch in archs) else None


def uncovered(driver: Driver, toolkit: Version, archs: Sequence[Arch]) -> list[Version]:
    """The visible cards that the kernels support, but that this code does not run on."""
    cards = sorted({card for card in driver.cards if card >= LEAST_CAPABILITY})
    return [card for card in cards if not any(arch.runs_on(card, driver.cuda, toolkit) for arch in archs)]


def archs_for(cards: Sequence[Version], nvcc: Nvcc | None) -> list[Arch]:
    """Each card's own. A card that is later than the compiler gets the compiler's latest PTX."""
    latest = nvcc.targets[-1] if nvcc and nvcc.targets else max(cards)
    return sorted({Arch(min(card, latest), ptx=card > latest) for card in cards})


def mend(cards: Sequence[Version], driver: Driver | None) -> str:
    """The shell command that builds this installation again, for these cards and with a toolkit that fits."""
    try:
        nvcc = find_nvcc()
    except ValueError:
        nvcc = None  # the build will name it
    if nvcc and nvcc.cuda < LEAST_TOOLKIT:
        nvcc = None
    cards = [card for card in cards if card >= LEAST_CAPABILITY]
    needs_12 = min(cards) < (7, 5) or (driver is not None and driver.cuda[0] < 13)
    first = ""
    if needs_12 and not (nvcc and nvcc.cuda[0] < 13):
        first, nvcc = f"{GET_CUDA_12} && {USE_CUDA_12} ", None
    archs = " ".join(map(str, archs_for(cards, nvcc)))
    return f'{first}CIBEXT_CUDA=1 TORCH_CUDA_ARCH_LIST="{archs}" {_reinstall()}'


def _reinstall() -> str:
    """With the installer, the environment and the source that this copy came from."""
    installed = next((each for each in metadata.distributions(name="cibext") if each.read_text("INSTALLER")), None)
    installer = installed.read_text("INSTALLER") if installed else None
    if (installer or "").strip() == "uv":
        words = ["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-deps", "--no-cache"]
    else:
        on_path = shutil.which("pip") == os.path.join(sysconfig.get_path("scripts"), "pip")
        words = ["pip"] if on_path else [sys.executable, "-m", "pip"]
        words += ["install", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    url, checkout = origin.get("url", ""), Path(__file__).resolve().parents[1]
    local = unquote(urlparse(url).path) if url.startswith("file:") else None
    if (checkout / "csrc").is_dir() and (checkout / "setup.py").is_file():
        return shlex.join([*words, "--editable", str(checkout)])
    if vcs := origin.get("vcs_info"):
        return shlex.join([*words, f"{vcs['vcs']}+{url}@{vcs['commit_id']}"])
    if url and not url.endswith(".whl") and (local is None or os.path.exists(local)):
        return shlex.join([*words, local or url])
    return shlex.join([*words, "."]) + "  # in a checkout of cibext"
