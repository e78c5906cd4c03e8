import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets and recorded outputs, which the repository does not hold."""
    folder = Path(os.environ.get("CIBEXT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no test data: set CIBEXT_TEST_DATA")
    return folder
