"""Measures an output against PyTorch's."""

import numpy as np

# Beyond this, ONNX Runtime does not agree with PyTorch.
PEER_TOLERANCE = 3e-3
# Another input must move an answer by this much.
LEAST_RESPONSE = 0.02
# Values from here on are a mask's, and would drown the others.
MASKED = 1e8


def error(got, want):
    """The largest error of any element, in standard deviations of the answer."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return np.inf
    plain = np.abs(want) < MASKED
    if not np.allclose(got[~plain], want[~plain], equal_nan=True) or not np.isfinite(got[plain]).all():
        return np.inf
    got, want = got[plain].astype(np.float64), want[plain].astype(np.float64)
    if np.array_equal(got, want):
        return 0.0
    spread = want.std() if want.size > 16 else 0
    return float(np.abs(got - want).max() / (spread or np.abs(want).max() or 1))


def is_alive(answer, for_another_input):
    """Whether agreeing with this answer says anything."""
    return np.isfinite(answer).all() and LEAST_RESPONSE < error(for_another_input, answer) < np.inf
