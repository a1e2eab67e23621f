import pytest

from safetrain._training import engine


@pytest.fixture(params=[False, True], ids=["branching", "selecting"])
def either_step(request, monkeypatch):
    """The step that a CPU gets, then the one that a GPU gets."""
    monkeypatch.setattr(engine, "_control_flow_stalls", lambda array: request.param)
