"""What the build decides from its environment. These tests configure, and compile nothing."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

import cibext

from .conftest import ROOT

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("build")


def configure(folder, **variables):
    """CMake's messages, and the compile commands if it succeeded."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("CIBEXT_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDACXX")}
    options = ["-G", "Ninja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    environment = inherited | {"CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(
        ["cmake", "-S", ROOT, "-B", folder, *options], env=environment, capture_output=True, text=True
    )
    commands = json.loads((folder / "compile_commands.json").read_text()) if done.returncode == 0 else []
    return " ".join((done.stdout + done.stderr).split()), " ".join(entry["command"] for entry in commands)


@needs_nvcc
@pytest.mark.parametrize(
    ("wanted", "codes"),
    [
        ("8.0;9.0+PTX", {"sm_80", "sm_90", "compute_90"}),
        ("8.6 9.0a", {"sm_86", "sm_90a"}),
        ("Hopper", {"sm_90", "compute_90"}),
        ("", {"sm_75", "sm_80", "sm_90", "compute_90"}),
    ],
)
def test_the_architecture_list_is_obeyed_exactly(folder, wanted, codes):
    messages, commands = configure(folder, TORCH_CUDA_ARCH_LIST=wanted)
    assert set(re.findall(r"code=\[(\w+)\]", commands)) == codes, messages
    assert "torch" not in commands.replace(str(ROOT), "")


@needs_nvcc
@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("90", "entries look like 8.0"),
        ("9.9", "cannot build for 9.9"),
        ("6.1;8.0", "need compute capability 7.0 (Volta) or later, and CUDA 11.8"),
        ("Pascal", "cannot be built for 6.0"),
    ],
)
def test_a_bad_architecture_is_refused(folder, wanted, message):
    messages, commands = configure(folder, TORCH_CUDA_ARCH_LIST=wanted)
    assert message in messages
    assert not commands


def test_a_native_build_has_only_what_this_machine_runs(folder):
    messages, commands = configure(folder, CIBEXT_NATIVE="1")
    assert set(re.findall(r"-DCIB_ISA=(\w+)", commands)) == {cibext.build_info()["cpu_isas"][-1]}, messages
    assert "club.cu" not in commands  # no GPU is visible
    assert "CIBEXT_NATIVE must be 0 or 1" in configure(folder, CIBEXT_NATIVE="yes")[0]


def test_cuda_can_be_forced_off_and_a_missing_nvcc_is_announced(tmp_path):
    messages, commands = configure(tmp_path, CUDA_HOME=str(tmp_path))
    assert "CPU-only build, because nvcc was not found" in messages
    assert "club.cpp" in commands
    assert "club.cu" not in commands
    assert "CIBEXT_CUDA=1, but nvcc was not found" in configure(tmp_path, CUDA_HOME=str(tmp_path), CIBEXT_CUDA="1")[0]
    assert "CIBEXT_CUDA must be 0 or 1" in configure(tmp_path, CIBEXT_CUDA="maybe")[0]
    messages, commands = configure(tmp_path, CIBEXT_CUDA="0")
    assert "CPU-only build" in messages
    assert "club.cu" not in commands


@pytest.mark.skipif("TORCH_CUDA_ARCH_LIST" not in os.environ or os.environ.get("CIBEXT_CUDA") != "1", reason="CI only")
def test_build_info_records_the_architectures():
    assert cibext.build_info()["cuda_archs"] == re.split("[; ]", os.environ["TORCH_CUDA_ARCH_LIST"])


def test_the_sdist_holds_everything_that_the_build_reads(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--sdist", "-n", "-x", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = [path for pattern in ("csrc/**/*.*", "cmake/*", "cibext/**/*.py") for path in ROOT.glob(pattern)]
    assert {"CMakeLists.txt", *(str(path.relative_to(ROOT)) for path in sources)} <= packed
