"""Linear and cubic interpolation at arbitrary coordinates."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..dtypes import Array, wide


def filter_weights(distance: Array, cubic: float | None) -> Array:
    """The triangle, or Keys's cubic with the coefficient `cubic`."""
    d = np.abs(distance)
    if cubic is None:
        return np.asarray(np.maximum(1 - d, 0))
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def sample(
    image: Array,
    rows: Array,
    columns: Array,
    cubic: float | None = None,
    fold: Callable[[Array, int], Array] = lambda places, size: places,
) -> Array:
    """From [channel, row, column] to [channel, *rows.shape]. What `fold` leaves outside the image is zero."""

    def weights(at: Array, size: int) -> Array:
        places = np.arange(math.floor(at.min()) - 2, math.ceil(at.max()) + 3)
        pixels = fold(places, size)[:, None] == np.arange(size)
        return np.asarray(filter_weights(places - at[..., None], cubic) @ pixels)

    _, height, width = image.shape
    return np.asarray(
        np.einsum("...i,...j,cij->c...", weights(rows, height), weights(columns, width), wide(image))
    )
