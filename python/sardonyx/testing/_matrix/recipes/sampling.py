"""Operators that sample images at computed coordinates, and box suppression."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import Array, is_float, wide
from ..formulas.evaluator import evaluate
from ..formulas.interpolation import sample
from ..formulas.resize import resize
from ..registry import recipe


def _upsample(b: Builder) -> None:
    """Upsample and Resize-10 have no half-pixel offset, and their nearest element is the one below."""
    x, scales = b.spanning(1, 2, 4, 5), [1.0, 1.0, 1.5, 2.0]
    given: dict[str, Any] = {"scales": scales} if b.has("scales") else {"height_scale": 1.5, "width_scale": 2}
    old: dict[str, Any] = {"scales": scales, "coordinate_transformation_mode": "asymmetric"}
    b.exact([x], resize(x, nearest_mode="floor", **old), **given)
    if is_float(b.dtype):
        b.node([x], resize(x, mode="linear", **old), mode="bilinear" if b.version == 1 else "linear", **given)


def _resizes(b: Builder) -> list[dict[str, Any]]:
    """How an interpolated integer is rounded is not in the spec, so only floats are interpolated."""
    transform = "coordinate_transformation_mode"
    variants: list[dict[str, Any]] = [
        {"scales": np.array([1, 1, 1.5, 0.5])},
        {"sizes": [1, 2, 7, 9], transform: "asymmetric", "nearest_mode": "ceil"},
        {"sizes": [1, 2, 3, 4], transform: "tf_crop_and_resize", "roi": [0, 0, 0.25, 0, 1, 1, 1, 0.75]},
    ]
    if b.version == 11:
        variants.append({"sizes": [1, 2, 3, 4], transform: "tf_half_pixel_for_nn", "nearest_mode": "floor"})
    if b.has("axes"):
        variants.append({"sizes": np.array([9, 9]), "axes": [3, 2], "keep_aspect_ratio_policy": "not_larger"})
    if not is_float(b.dtype):
        return variants
    crop = {transform: "tf_crop_and_resize", "roi": np.array([0, 0, -0.25, 0.25, 1, 1, 0.875, 1.5])}
    variants += [
        {"scales": [1, 1, 2, 0.75], "mode": "linear"},
        {"sizes": [1, 2, 7, 9], "mode": "linear", transform: "align_corners"},
        {"sizes": [1, 2, 5, 5], "mode": "linear", "extrapolation_value": 7, **crop},
        {"sizes": [1, 2, 6, 9], "mode": "cubic", transform: "pytorch_half_pixel"},
        {"scales": [1, 1, 2, 1.5], "mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    ]
    if b.has("antialias"):
        variants.append({"sizes": [1, 2, 3, 2], "mode": "linear", "antialias": 1, "exclude_outside": 1})
    if b.version >= 19:
        variants.append({"scales": [1, 1, 1.625, 0.75], "mode": "linear", transform: "half_pixel_symmetric"})
    return variants


@recipe("Resize", "Upsample")
def resizes(b: Builder) -> None:
    if not b.has("roi"):
        _upsample(b)
        return
    x = b.spanning(1, 2, 4, 6)
    unused: dict[str, Any] = {"roi": [], "scales": []} if b.version == 11 else {}  # not yet optional
    for arguments in _resizes(b):
        # Coordinates may be computed in the type of the scales, whatever the type of the data.
        slack = 2 if "mode" in arguments else 0
        b.node([x], resize(x, **arguments), slack=slack, computed_in=np.float32, **(unused | arguments))


def _reflected(places: Array, size: int) -> Array:
    return np.asarray(size - 1 - np.abs(places % (2 * size - 2) - (size - 1)))


@recipe("GridSample")
def grid_sample(b: Builder) -> None:
    x = b.spanning(2, 2, 4, 5)
    # Odd sixty-fourths: exact in every float type, and never half-way between two pixels.
    grid = (2 * b.rng.integers(-40, 40, (2, 3, 6, 2)) + 1) / 64
    rows, columns = (np.rint(((grid[..., i] + 1) * n - 1) / 2).clip(0, n - 1) for i, n in [(1, 4), (0, 5)])
    want = x[np.arange(2)[:, None, None], :, rows.astype(int), columns.astype(int)]
    b.exact([x, grid], np.moveaxis(want, -1, 1), mode="nearest", padding_mode="border")
    if not is_float(b.dtype):
        return
    x, grid, coordinates = x[:1], grid[:1, :2], b.dtype_of("T2")
    precision = coordinates if coordinates.itemsize >= 4 else np.float32
    down, across = (grid[0, ..., 1] + 1) / 2, (grid[0, ..., 0] + 1) / 2
    b.node([x, grid], sample(x[0], 4 * down - 0.5, 5 * across - 0.5)[None], computed_in=precision)
    mirrored: dict[str, Any] = {"padding_mode": "reflection", "align_corners": 1}
    want_cubic = sample(x[0], 3 * down, 4 * across, cubic=-0.75, fold=_reflected)[None]
    mode = "cubic" if b.version >= 20 else "bicubic"
    b.node([x, grid], want_cubic, mode=mode, computed_in=precision, **mirrored)


@recipe("AffineGrid")
def affine_grid(b: Builder) -> None:
    for sizes, align in [((5, 7), 0), ((2, 3, 4), 1)]:
        theta = b.data(2, len(sizes), len(sizes) + 1)
        steps = [np.linspace(-1, 1, n) * (1 if align else (n - 1) / n) for n in sizes]
        points = np.stack([*np.meshgrid(*steps, indexing="ij")[::-1], np.ones(sizes)], -1)
        want = np.einsum("...j,nij->n...i", points, wide(theta))
        b.node([theta, np.array([2, 3, *sizes])], want, align_corners=align or None)


@recipe("RoiAlign")
def roi_align(b: Builder) -> None:
    boxes = np.array([[0.5, 1, 9, 7.5], [3, 2.5, 4, 3], [6, 4, 15, 13]])
    inputs = [b.data(2, 2, 6, 7), boxes, np.array([1, 0, 1])]
    pooled = {"output_height": 2, "output_width": 4, "spatial_scale": 0.5}
    shifted = {"coordinate_transformation_mode": "output_half_pixel"}  # all that version 10 can do
    variants: list[dict[str, Any]] = [
        pooled,
        {"mode": "max", "sampling_ratio": 2, **pooled, **b.known(**shifted)},
    ]
    for attributes in variants:
        meant = attributes | ({} if b.version >= 16 else shifted)
        b.node(inputs, evaluate("RoiAlign", inputs, **meant), computed_in=np.float32, **attributes)


@recipe("MaxRoiPool")
def max_roi_pool(b: Builder) -> None:
    def cut(start: int, end: int, index: int, count: int) -> slice:
        length = (end - start + 1) / count
        return slice(start + math.floor(index * length), start + math.ceil((index + 1) * length))

    x, boxes = b.data(2, 3, 6, 8), np.array([[1, 0, 2, 12, 10], [0, 4, 4, 6, 8], [1, 2, 0, 14, 6]])
    want = np.zeros((3, 3, 2, 4))
    for box, row, column in np.ndindex(3, 2, 4):
        left, top, right, bottom = boxes[box, 1:] // 2
        region = x[boxes[box, 0], :, cut(top, bottom, row, 2), cut(left, right, column, 4)]
        want[box, :, row, column] = wide(region).max((1, 2))
    b.exact([x, boxes], want, pooled_shape=[2, 4], spatial_scale=0.5)


def _survivors(low: Array, high: Array, scores: Array, limit: int, overlap: float, floor: float) -> list[int]:
    areas = (high - low).prod(1)
    kept: list[int] = []
    for box in np.argsort(-scores):
        shared = (np.minimum(high[kept], high[box]) - np.maximum(low[kept], low[box])).clip(0).prod(1)
        if scores[box] > floor and np.all(shared / (areas[kept] + areas[box] - shared) <= overlap):
            kept.append(int(box))
    return kept[:limit]


@recipe("NonMaxSuppression")
def non_max_suppression(b: Builder) -> None:
    centres, sizes = b.rng.integers(0, 6, (2, 20, 2)), 2 * b.rng.integers(1, 5, (2, 20, 2))
    low, high, scores = centres - sizes // 2, centres + sizes // 2, b.data(2, 3, 20, low=0, high=1)
    overlap = 77 / 256  # no ratio of these areas comes near it
    want = [
        [batch, label, box]
        for batch, label in np.ndindex(2, 3)
        for box in _survivors(low[batch], high[batch], scores[batch, label], 6, overlap, 0.25)
    ]
    settings = [scores, np.array([6]), [overlap], [0.25]]
    b.exact([np.concatenate([low, high], -1), *settings], want)
    b.exact([np.concatenate([centres, sizes], -1), *settings], want, center_point_box=1)
