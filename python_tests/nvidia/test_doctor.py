"""`cibext doctor` beside a mock driver, and the command that it prints."""

import json
import re
import shlex
import sys
from importlib import metadata

import pytest
import torch

from build_tools import cuda_plan
from cibext import _nvidia
from cibext._bench import doctor
from cibext.cli import main
from cibext.ops import _native

from ..conftest import ROOT


@pytest.fixture
def examine(monkeypatch, capsys):
    """The exit status and output of the command, for a build with that toolkit and those architectures."""
    monkeypatch.setattr(doctor, "_devices", list)  # test_bench.py has the ops' checks
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(toolkit, archs, *flags):
        monkeypatch.setattr(_native._C, "cuda_version", toolkit)
        monkeypatch.setattr(_native._C, "cuda_archs", archs)
        return main(["doctor", *flags]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("driver", "toolkit", "archs"),
    [
        ("", "", ""),
        ("", "13.0.88", "9.0"),
        ("13.0", "", ""),
        ("13.0 8.9", "13.2.51", "8.0"),
        ("13.0 12.0", "12.4.131", "9.0+PTX"),
        ("13.0 6.1 9.0", "13.0.88", "9.0a"),
    ],
)
def test_a_build_that_fits_passes(machine, examine, driver, toolkit, archs):
    machine(driver)
    status, printed = examine(toolkit, archs)
    assert status == 0
    assert "MISMATCH" not in printed
    assert re.search(f"driver +{f'supports CUDA {driver[:4]}' if driver else 'none'}\n", printed)
    assert re.search(f"gpus +{driver[5:] or 'none'}\n", printed)


@pytest.mark.parametrize(
    ("driver", "nvcc", "toolkit", "archs", "reason", "gets_cuda_12"),
    [
        ("13.0 9.0", None, "", "", "built for the CPU alone", False),
        ("13.0 8.6 9.0", None, "13.0.88", "8.0", "cannot run on compute capability 9.0", False),
        ("13.0 12.0", "12.4", "12.4.131", "9.0", "cannot run on compute capability 12.0", False),
        ("13.0 12.0", None, "13.2.51", "9.0+PTX", "cannot run on compute capability 12.0", False),
        ("12.4 8.0", "12.4", "13.0.88", "8.0", "CUDA 13 needs driver 580", False),
        ("12.4 8.0", "13.0", "13.0.88", "8.0", "CUDA 13 needs driver 580", True),
        ("13.0 7.0", None, "13.0.88", "7.5 8.0 9.0+PTX", "cannot run on compute capability 7.0", True),
    ],
)
def test_the_one_command_mends_a_mismatch(machine, examine, driver, nvcc, toolkit, archs, reason, gets_cuda_12):
    machine(driver, nvcc)
    status, printed = examine(toolkit, archs)
    assert status == 1
    assert reason in printed
    (command,) = (line for line in printed.splitlines() if "pip install" in line)
    assert command.strip().startswith(f"{_nvidia.GET_CUDA_12} && {_nvidia.USE_CUDA_12} ") == gets_cuda_12

    variables = dict(word.split("=") for word in shlex.split(command) if word.startswith(("CIBEXT_", "TORCH_")))
    machine(driver, "12.4" if gets_cuda_12 else nvcc, **variables)
    plan = cuda_plan.decide()
    assert examine(_nvidia.dotted(plan.nvcc.cuda), " ".join(map(str, plan.archs)))[0] == 0


@pytest.mark.parametrize(("driver", "advice"), [("13.0 6.1", "CIBEXT_REFERENCE=1"), ("11.4 8.0", "Install driver 580")])
def test_where_no_build_helps_none_is_advised(machine, examine, driver, advice):
    machine(driver)
    status, printed = examine("13.0.88", "8.0")
    assert status == 1
    assert advice in printed
    assert "pip install" not in printed


@pytest.mark.parametrize(
    ("toolkit", "archs", "card", "answer"),
    [
        ("13.0.88", "8.0", "8.9", "Yes.*driver 580 or later"),
        ("12.4.131", "8.0 9.0", "sm_90", "Yes.*driver 525 or later"),
        ("12.4.131", "9.0+PTX", "12.0", "Yes.*from 570 on that supports CUDA 12.4, which compiles"),
        ("13.0.88", "9.0", "12.0", 'No.*TORCH_CUDA_ARCH_LIST="12.0" .*pip install'),
        ("13.0.88", "9.0+PTX", "8.0", 'No.*TORCH_CUDA_ARCH_LIST="8.0"'),
        ("", "", "8.0", "No: this build is for the CPU alone"),
        ("13.0.88", "8.0", "6.1", "No.*7.0"),
    ],
)
def test_it_answers_for_a_card_that_is_not_here(machine, examine, toolkit, archs, card, answer):
    machine("")
    status, printed = examine(toolkit, archs, "--for", card)
    assert re.match(answer, printed, re.DOTALL) and status == answer.startswith("No")


def test_a_torch_that_is_too_late_for_the_driver_is_named(machine, examine, monkeypatch):
    machine("12.4 8.0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "No GPU was checked: torch is built with CUDA 13.0. CUDA 13 needs driver 580" in examine("12.4.1", "8.0")[1]


@pytest.mark.parametrize(
    ("installer", "origin", "ending"),
    [
        ("pip", {"url": "{folder}/my%20checkout", "dir_info": {}}, "--no-deps --no-cache-dir '{path}/my checkout'"),
        ("pip", {"url": "{folder}/gone", "dir_info": {}}, "--no-cache-dir .  # in a checkout of cibext"),
        ("pip", {"url": "{folder}/cibext.whl", "archive_info": {}}, "--no-cache-dir .  # in a checkout of cibext"),
        (
            "uv",
            {"url": "https://example.org/cibext", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "uv pip install --python {python} --reinstall --no-deps --no-cache git+https://example.org/cibext@abc",
        ),
    ],
)
def test_the_command_installs_from_where_this_copy_came(machine, monkeypatch, tmp_path, installer, origin, ending):
    machine("13.0 9.0")
    (tmp_path / "my checkout").mkdir()
    (tmp_path / "cibext.whl").touch()
    (tmp_path / "INSTALLER").write_text(f"{installer}\n")
    (tmp_path / "direct_url.json").write_text(json.dumps(origin).replace("{folder}", tmp_path.as_uri()))
    monkeypatch.setattr(metadata, "distributions", lambda name: [metadata.PathDistribution(tmp_path)])
    assert _nvidia.mend([(9, 0)], None).endswith(f"--editable {shlex.quote(str(ROOT))}")
    monkeypatch.setattr(_nvidia, "__file__", str(tmp_path / "cibext" / "_nvidia.py"))
    assert _nvidia.mend([(9, 0)], None).endswith(ending.format(path=tmp_path, python=shlex.quote(sys.executable)))
