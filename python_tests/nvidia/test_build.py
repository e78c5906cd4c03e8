"""That CMake carries out the plan, whose rules `test_plan.py` tests. Only the slow test compiles anything."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

import cibext

from ..conftest import ROOT

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(autouse=True)
def _no_driver(libcuda, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libcuda.parent), prepend=":")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("build")


def configure(folder, **variables):
    """CMake's messages, and the compile commands if it succeeded."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("CIBEXT_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDACXX")}
    options = ["-G", "Ninja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    environment = inherited | variables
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
        ("6.1 8.6 9.0a", {"sm_86", "sm_90a"}),
        ("Hopper", {"sm_90", "compute_90"}),
        ("", {"sm_75", "sm_80", "sm_90", "compute_90"}),
    ],
)
def test_the_architecture_list_reaches_nvcc(folder, wanted, codes):
    messages, commands = configure(folder, TORCH_CUDA_ARCH_LIST=wanted)
    assert set(re.findall(r"code=\[(\w+)\]", commands)) == codes, messages
    assert ("Leaving out 6.1" in messages) == ("6.1" in wanted)
    assert "torch" not in commands.replace(str(ROOT), "")


@needs_nvcc
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["7.5", "8.0"])
def test_a_strict_build_passes_for_the_other_default_architectures(arch, tmp_path):
    messages, commands = configure(tmp_path, TORCH_CUDA_ARCH_LIST=arch, CIBEXT_WERROR="1")
    assert "--warn-on-spills" in commands, messages
    done = subprocess.run(["cmake", "--build", tmp_path, "--target", "cuda_kernels"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_refusal_stops_cmake(folder):
    messages, commands = configure(folder, CIBEXT_CUDA="1", TORCH_CUDA_ARCH_LIST="Pascal")
    assert "cannot build for 6.0" in messages
    assert not commands


def test_a_native_build_has_only_what_this_machine_runs(folder):
    messages, commands = configure(folder, CIBEXT_NATIVE="1")
    assert set(re.findall(r"-DCIB_ISA=(\w+)", commands)) == {cibext.build_info()["cpu_isas"][-1]}, messages
    assert "club.cu" not in commands  # there is no driver
    assert "CIBEXT_NATIVE must be 0 or 1" in configure(folder, CIBEXT_NATIVE="yes")[0]


def test_cuda_can_be_forced_off_and_a_missing_nvcc_is_announced(machine, tmp_path):
    home = str(machine())
    messages, commands = configure(tmp_path, CUDA_HOME=home)
    assert "CPU-only build, because nvcc was not found" in messages
    assert "club.cpp" in commands
    assert "club.cu" not in commands
    for cuda in ({"CIBEXT_CUDA": "1"}, {"MOCK_DRIVER": "13.0 9.0"}):
        assert "CUDA is wanted, but nvcc was not found" in configure(tmp_path, CUDA_HOME=home, **cuda)[0]
    messages, commands = configure(tmp_path, CIBEXT_CUDA="0", MOCK_DRIVER="13.0 9.0")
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
    patterns = ("csrc/**/*.*", "cmake/*", "build_tools/*.py", "cibext/**/*.py")
    sources = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert {"CMakeLists.txt", *(str(path.relative_to(ROOT)) for path in sources)} <= packed
    assert (tmp_path / f"cibext-{cibext.__version__}.tar.gz").is_file()
