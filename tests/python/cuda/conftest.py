import pytest

import sardonyx as sx


@pytest.fixture(scope="session")
def nvrtc_log():
    """Compiles source for an architecture, and gives ptxas's report."""
    try:
        sx._core.nvrtc_log("", 80)
    except sx.TargetError as error:
        pytest.skip(str(error))
    return sx._core.nvrtc_log
