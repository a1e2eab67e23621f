import pytest

from safetrain._training import engine


@pytest.fixture(params=["replaying", "branching", "selecting"])
def either_step(request, monkeypatch):
    """The step of a small model on a CPU, of a large one there, and of any on a GPU."""
    monkeypatch.setattr(engine, "_control_flow_stalls", lambda array: request.param == "selecting")
    if request.param == "branching":
        monkeypatch.setattr(engine, "_SMALL_MODEL_BYTES", 0)
