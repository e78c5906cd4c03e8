import pytest


def pytest_collection_modifyitems(items):
    """A false alarm from one of attach's own warnings fails any test in this folder."""
    for item in items:
        if item.path.parent.name == "backbones":
            item.add_marker(pytest.mark.filterwarnings("error::UserWarning:cibext"), append=False)
            item.add_marker(pytest.mark.filterwarnings("error:backward.. ran"), append=False)
