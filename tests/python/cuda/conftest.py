import pytest

import sardonyx as sx


@pytest.fixture(scope="session")
def nvrtc():
    """Gives the image and the log for a source and an architecture. A build with CUDA must have it."""
    try:
        sx._core.compile_with_nvrtc("", 80)
    except sx.TargetError as error:
        if "no CUDA support" not in str(error):
            raise
        pytest.skip(str(error))
    return sx._core.compile_with_nvrtc
