import gc
import os
import re
from pathlib import Path

import pytest
import torch

# Before the hub's client is imported. TRL would report each trainer, and bitsandbytes would look there for kernels.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")

ROOT = Path(__file__).resolve().parents[1]
GPUS = ["cuda"] if torch.cuda.is_available() else []
# Whole kinds of slow tests, by their ids. Any other test that starts a process takes `@pytest.mark.slow`.
SLOW = re.compile(
    r"emulator/|test_(sass|build|process|memory|distributed|ranks)\.py|::test_(inductor|two_ranks|two_processes)"
)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets and recorded outputs, which the repository does not hold."""
    folder = Path(os.environ.get("CIBEXT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public data sets and recorded outputs: set CIBEXT_TEST_DATA to their folder")
    return folder


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    return request.param


@pytest.fixture
def without_clipping(monkeypatch):
    """The paper's critic is then fitted by torch's Adam as it is, which earlier releases used."""
    monkeypatch.setattr("cibext._regulariser._adam._LEAST_LIMIT", float("inf"))


def pytest_configure():
    """NVIDIA's images switch TF32 on, which would put every reference 4e-4 out."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup():
    """Each Trainer run calls gc.collect(), which would walk the millions of objects that the imports made."""
    gc.collect()
    gc.freeze()
