"""Peak memory of the matched recipe. `python -m python_tests.nn.test_memory` prints it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cibext

STATUS = Path("/proc/self/status")


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", STATUS.read_text())[1]) / 1024


def matched_peak_mib():
    """Growth of peak resident memory over one forward and backward pass at the paper's sizes."""
    torch.manual_seed(0)
    cib = cibext.CIBLoss(768, pairing="matched")
    t_v, t_l = torch.randn(64, 36, 768, requires_grad=True), torch.randn(64, 20, 768, requires_grad=True)
    mask_l = torch.arange(20).expand(64, 20) < 9
    cib(t_v[:2].detach(), t_l[:2].detach(), None, mask_l[:2]).loss.backward()  # loads code, which is not the subject
    before = resident_mib("VmRSS")
    cib(t_v, t_l, None, mask_l).loss.backward()
    return resident_mib("VmHWM") - before


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's memory counters")
def test_the_matched_recipe_at_batch_64_takes_under_400_mib():
    # A process's peak never falls, so this needs a new one.
    command = [sys.executable, "-m", "python_tests.nn.test_memory"]
    result = subprocess.run(command, cwd=Path(__file__).resolve().parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 10 < float(result.stdout.split()[0]) < 400


if __name__ == "__main__":
    print(f"{matched_peak_mib():.0f} MiB")
