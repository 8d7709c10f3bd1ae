"""Cast between numeric types."""

from __future__ import annotations

import numpy as np

from ..dtypes import Array, DType, convert, is_float, limits, name_of, wide


def cast(x: Array, dtype: DType, saturate: bool = True, round_mode: str = "up", version: int = 24) -> Array:
    name = name_of(dtype)
    if not is_float(dtype) or dtype.itemsize > 1:
        return convert(x, dtype)
    values = wide(x).astype(np.float64)
    if name == "float8_e8m0fnu":
        fraction, exponent = np.frexp(values)
        up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
        values = np.ldexp(1.0, exponent - 1 + up)
    if saturate or not name.startswith("float8"):
        clamped = np.clip(values, *limits(dtype))
        # Before opset 24 the types without a negative zero turn infinity into NaN even when saturating.
        values = np.where(np.isinf(values) & (version < 24 and name.endswith("fnuz")), np.nan, clamped)
    return convert(values, dtype)
