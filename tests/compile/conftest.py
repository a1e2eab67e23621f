import pytest

import safetrain


@pytest.fixture
def empty_cache():
    """Starts with no program and no history, and restores the cache's options afterwards."""
    safetrain.clear_cache()
    options = safetrain.configure_cache()
    yield
    safetrain.configure_cache(**options)
