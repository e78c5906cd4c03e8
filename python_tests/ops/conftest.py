import os

import pytest
import torch

from cibext.ops import _native, _plans, _spec, _trial

from ..conftest import GPUS
from ..emulator import load

EMULATOR = os.environ.get("CIBEXT_TEST_EMULATOR")

if EMULATOR:
    _native.emulate(load(EMULATOR))
    _trial.is_due = lambda device: False  # these tests are about the kernels themselves


@pytest.fixture(params=["emulator"] if EMULATOR else _native.CPU_ISAS + GPUS)
def backend(request, monkeypatch):
    """Runs a test on every set of kernels that this machine has. The value is the device for its tensors."""
    if request.param in _native.CPU_ISAS:
        monkeypatch.setattr(_native, "_cpu", getattr(_native._C, request.param))
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def keep_nothing(monkeypatch):
    """Makes backward recompute pair-by-pair matrices, as it does for very many rows."""
    monkeypatch.setattr(_spec, "KEEP_BYTES", 0)
    monkeypatch.setattr(_plans.Direction, "cached_plan", _plans.Direction.plan)


@pytest.fixture(autouse=True)
def _seeded_with_nan_for_uninitialised_outputs():
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public switch imports the whole compiler
    yield
    torch._C._set_deterministic_algorithms(False)
