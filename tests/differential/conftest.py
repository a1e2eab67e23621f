import pytest

from tests.differential import harness


@pytest.fixture(autouse=True)
def _side(request, monkeypatch):
    if request.config.getoption("--installed"):
        monkeypatch.setattr(harness, "DEFAULT", harness.INSTALLED)
