"""Options for the benchmarks, and the results file that they fill, one for each processor or card."""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.report import FORMAT_VERSION
from cibext._bench import machine

STARTED = time.monotonic()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.addoption("--results", type=Path, default=Path(__file__).parent / "results", help="folder for the results")
    parser.addoption("--time-limit", type=float, default=float("inf"), help="start no case after so many seconds")
    parser.addoption("--warm-up", action="store_true", help="only compile the baselines, and time nothing")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if item.name.startswith("test_warm_up") == config.getoption("warm_up")]


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    return torch.device(pytestconfig.getoption("device"))


@pytest.fixture(scope="session")
def _document(device: torch.device) -> dict[str, Any]:
    machine.keep_freed_memory()
    return {
        "format_version": FORMAT_VERSION,
        "machine": machine.describe(device) | machine.ceilings(device),
        "results": [],
    }


@pytest.fixture
def results(_document: dict[str, Any], pytestconfig: pytest.Config) -> Iterator[dict[str, Any]]:
    """The results file's contents. It is saved after every case, so an interrupted run keeps what it measured."""
    if time.monotonic() - STARTED > pytestconfig.getoption("time_limit"):
        pytest.skip("out of time")
    yield _document
    about, folder = _document["machine"], pytestconfig.getoption("results")
    kernels = about["cpu_isa"] if about["device"] == "cpu" else ""
    name = re.sub(r"\W+", "-", f"{about['device']} {about['hardware']} {kernels}".lower()).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(_document, indent=1) + "\n")
