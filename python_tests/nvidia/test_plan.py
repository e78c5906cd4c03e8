"""What the build decides from a mock driver, a mock nvcc and its variables."""

import importlib
import os
import platform
import re
import sys

import pytest
from torch.utils import cpp_extension

from build_tools import cuda_plan

from ..conftest import ROOT

NGC = "5.2 6.0 6.1 7.0 7.2 7.5 8.0 8.6 8.7 9.0+PTX"
WHEELS = ["nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-runtime", "nvidia-cuda-cccl"]


def archs():
    return " ".join(map(str, cuda_plan.decide().archs))


@pytest.mark.parametrize(
    ("driver", "nvcc", "variables", "downloads", "built"),
    [
        ("13.0 9.0", None, {}, True, "9.0"),  # CUDA_HOME names a folder without nvcc
        ("13.2 8.6 8.6 7.5", None, {}, True, "7.5 8.6"),
        ("13.0 9.0", None, {"CIBEXT_NATIVE": "1"}, True, "9.0"),  # make demo
        ("13.0 9.0", None, {"CIBEXT_NATIVE": "1", "CUDA_VISIBLE_DEVICES": ""}, True, "7.5 8.0 9.0+PTX"),
        ("", None, {"CIBEXT_CUDA": "1"}, True, "7.5 8.0 9.0+PTX"),
        ("13.0 9.0", "11.5", {}, True, "9.0"),  # a distribution's own toolkit
        ("13.0 9.0", "13.0", {}, False, "9.0"),
        ("12.2 7.0", "12.4", {}, False, "7.0"),
        ("13.0 12.0", "12.4", {}, False, "9.0+PTX"),  # a card that is later than the compiler
        ("14.0 14.0", None, {}, True, "12.1+PTX"),
        ("13.0 6.1 8.0", None, {}, True, "8.0"),  # an old card for the display
        ("", "13.0", {}, False, "7.5 8.0 9.0+PTX"),
        ("", "13.0", {"CIBEXT_NATIVE": "1"}, False, ""),
        ("", None, {}, False, ""),
        ("12.4 9.0", None, {"CIBEXT_CUDA": "0"}, False, ""),
        ("12.4 9.0", None, {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": "8.0"}, True, "8.0"),  # make wheel
    ],
)
def test_what_is_downloaded_and_built(machine, driver, nvcc, variables, downloads, built):
    machine(driver, nvcc, **variables)
    assert [each.partition("==")[0] for each in cuda_plan.requirements()] == WHEELS * downloads
    assert archs() == built


@pytest.mark.parametrize(("glibc", "cuda"), [("2.28", "13.0"), ("2.41", "13.0"), ("2.42", "13.2"), ("", "13.0")])
def test_the_wheels_are_of_one_release_that_suits_the_c_library(machine, monkeypatch, glibc, cuda):
    machine("13.0 9.0")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    assert cuda_plan.requirements() == [f"{name}=={cuda}.*" for name in WHEELS]


def test_a_machine_without_the_drivers_library_has_no_driver(machine, monkeypatch, tmp_path):
    machine("13.0 9.0")
    monkeypatch.setattr(cuda_plan.nvidia, "_DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))
    assert cuda_plan.requirements() == []
    assert "CPU-only build, because nvcc was not found" in cuda_plan.decide().warnings[0]


@pytest.mark.parametrize(
    ("driver", "nvcc", "variables", "message"),
    [
        ("12.4 8.0", None, {}, r"needs driver 580 .* only CUDA 12\.4\. Install that driver, or .*conda create"),
        ("12.4 8.0", None, {"CUDA_VISIBLE_DEVICES": ""}, "needs driver 580"),
        ("12.4 8.0", "13.0", {}, r"bin/nvcc is CUDA 13\.0\. CUDA 13 needs driver 580"),
        ("11.4 8.0", "12.4", {}, r"CUDA 12 needs driver 525 .* Install that driver\. "),
        ("13.0 7.0", None, {}, r"Nothing can be built for .* 7\.0\. .*conda create"),
        ("13.0 6.1", None, {}, r"need compute capability 7\.0 .* has 6\.1\. .*CIBEXT_CUDA=0"),
        ("13.0 9.0", None, {"TORCH_CUDA_ARCH_LIST": "8.0 8.6"}, r"leaves 8\.0 8\.6 to build, .* capability 9\.0"),
        ("13.0 8.7", None, {"TORCH_CUDA_ARCH_LIST": "8.0"}, "does not cover"),  # Jetson Orin
        ("13.0 10.3", None, {"TORCH_CUDA_ARCH_LIST": "10.0a+PTX"}, "does not cover"),
        ("12.2 9.0", "12.4", {"TORCH_CUDA_ARCH_LIST": "8.0+PTX"}, "does not cover"),  # later PTX than the driver reads
        ("", "11.5", {}, r"need CUDA 11\.8 or later"),
        ("", "13.0", {"TORCH_CUDA_ARCH_LIST": "90"}, r"entries look like 8\.0"),
        ("", "13.0", {"TORCH_CUDA_ARCH_LIST": "9.9"}, r"cannot build for 9\.9"),
        ("", "12.4", {"TORCH_CUDA_ARCH_LIST": "Pascal"}, r"cannot build for 6\.0 6\.1\+PTX\. .* 7\.0 \(Volta\)"),
        ("", None, {"CIBEXT_CUDA": "maybe"}, "CIBEXT_CUDA must be 0 or 1"),
        ("13.0 9.0", None, {"CUDACXX": "/no/such/nvcc"}, "/no/such/nvcc is not a working nvcc"),
    ],
)
def test_what_cannot_run_is_refused_before_any_download(machine, driver, nvcc, variables, message):
    machine(driver, nvcc, **variables)
    with pytest.raises(ValueError, match=message):
        cuda_plan.requirements()


@pytest.mark.parametrize(
    ("driver", "nvcc", "listed", "built", "dropped"),
    [
        ("13.0 8.9", "13.0", NGC, "7.5 8.0 8.6 8.7 9.0+PTX", "5.2 6.0 6.1 7.0 7.2"),
        ("12.4 7.0", "12.4", NGC, "7.0 7.2 7.5 8.0 8.6 8.7 9.0+PTX", "5.2 6.0 6.1"),
        ("13.0 12.0", None, "7.0 7.5 8.0 8.6 9.0+PTX", "7.5 8.0 8.6 9.0+PTX", "7.0"),
        ("", "12.4", "6.1;8.0;Blackwell", "8.0", "6.1 10.0 10.3 12.0 12.1+PTX"),
        ("", "13.0", " 8.6,9.0a;;8.6\n", "8.6 9.0a", None),
        ("13.0 10.3", "13.0", "10.0f", "10.0f", None),
        ("13.0 8.6 9.0", "13.0", "native", "8.6 9.0+PTX", None),
    ],
)
def test_what_cannot_be_built_is_dropped_with_a_warning(machine, driver, nvcc, listed, built, dropped):
    machine(driver, nvcc, TORCH_CUDA_ARCH_LIST=listed)
    assert archs() == built
    assert [each.partition(". The")[0] for each in cuda_plan.decide().warnings] == [f"Leaving out {dropped}"] * bool(
        dropped
    )


def test_native_without_a_gpu_is_the_default_list(machine):
    machine(nvcc="13.0", TORCH_CUDA_ARCH_LIST="native")
    assert archs() == "7.5 8.0 9.0+PTX"
    assert "no GPU is visible" in cuda_plan.decide().warnings[0]


def test_every_name_means_what_it_does_to_torch(monkeypatch):
    with open(cpp_extension.__file__, encoding="utf-8") as source:
        names = re.findall(r"\('([A-Z][A-Za-z+]+)', '\d+\.\d", source.read())
    assert "Ampere+Tegra" in names
    for entry in [*names, "Ampere+Tegra+PTX", "9.0a+PTX"]:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", entry)
        theirs = {flag.rpartition("=")[2] for flag in cpp_extension._get_cuda_arch_flags()}
        assert theirs == {
            f"{kind}_{str(arch).removesuffix('+PTX').replace('.', '')}"
            for arch in cuda_plan._parse(entry)
            for kind in ["sm", "compute"][: 1 + arch.ptx]
        }, entry


def test_the_installed_wheels_are_used_and_missing_ones_are_named(machine, monkeypatch, tmp_path):
    machine("13.0 9.0", TORCH_CUDA_ARCH_LIST="9.0+PTX")
    with monkeypatch.context() as only:
        only.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(ValueError, match=r'nvcc was not found.* `pip install "nvidia-cuda-nvcc==13'):
            cuda_plan.for_cmake()
        for name in WHEELS:
            (tmp_path / f"{name.replace('-', '_')}-13.0.dist-info").mkdir()
            (tmp_path / f"{name.replace('-', '_')}-13.0.dist-info" / "METADATA").write_text(f"Name: {name}\n")
        os.utime(tmp_path, (0, 0))  # the folder's listing is cached by this time
        plan = cuda_plan.for_cmake()
    assert plan["nvcc"] == str(tmp_path / "nvidia/cu13/bin/nvcc")
    assert plan["libraries"] == str(tmp_path / "nvidia/cu13/lib")
    assert plan["targets"] == "90-real;90-virtual"


@pytest.mark.parametrize("hook", ["get_requires_for_build_wheel", "get_requires_for_build_editable"])
def test_the_back_end_asks_for_the_wheels(machine, monkeypatch, hook):
    monkeypatch.setitem(sys.modules, "cuda_plan", cuda_plan)
    backend = importlib.import_module("build_tools.backend")
    assert 'build-backend = "backend"' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(backend.build_meta, hook, lambda settings: ["from-setuptools"])
    machine("13.0 9.0")
    assert getattr(backend, hook)() == [*cuda_plan.requirements(), "from-setuptools"]
    machine("12.4 9.0")
    with pytest.raises(SystemExit, match="needs driver 580"):
        getattr(backend, hook)()


def test_naming_a_card_on_a_login_node_gives_a_cuda_build(machine):
    machine("", None, TORCH_CUDA_ARCH_LIST="8.0")
    assert list(map(str, cuda_plan.decide().archs)) == ["8.0"]
    assert any(name.startswith("nvidia-cuda-nvcc") for name in cuda_plan.requirements())
