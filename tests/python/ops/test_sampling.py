"""Operators that read an image at computed places, and detection."""

import numpy as np
import pytest
from support.one_node import run_node
from support.peers import assert_agrees, codes, normal

from sardonyx.testing import assert_close

pytestmark = pytest.mark.targets("cpu", "cuda*")


def regions(count, size):
    """Corners in order, some of them outside the image."""
    corners = np.random.default_rng(count).uniform(-0.3 * size, 1.3 * size, (count, 2, 2)).astype(np.float32)
    return np.sort(corners, axis=1).reshape(count, 4)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "image"), [("nearest", (4, 5)), ("linear", (4, 5)), ("linear", (3, 2, 4))])
def test_grid_sample(target, mode, image, padding, align_corners):
    inputs = [normal(2, 19, *image), normal(2, *[3] * len(image), len(image), scale=2)]
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
    assert_agrees(target, "onnxruntime", "GridSample", inputs, **attributes)


@pytest.mark.heavy
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_cubic_grid_sample_agrees_with_pytorch(target, padding, align_corners):
    torch = pytest.importorskip("torch")
    inputs = [normal(2, 3, 4, 5, dtype=np.float64), normal(2, 6, 7, 2, dtype=np.float64)]
    want = torch.nn.functional.grid_sample(*map(torch.from_numpy, inputs), "bicubic", padding, align_corners)
    got = run_node(
        target, "GridSample", inputs, mode="cubic", padding_mode=padding, align_corners=int(align_corners)
    )
    assert_close(got, want.numpy())


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("padding", "want"), [("zeros", [0, 0, 0]), ("border", [1, 3, 3])])
def test_grid_sample_far_outside(target, mode, padding, want):
    x, grid = np.array([[[1, 2, 3]]], np.float32), np.array([[[-np.inf], [1e30], [np.inf]]], np.float32)
    assert run_node(target, "GridSample", [x, grid], mode=mode, padding_mode=padding).ravel().tolist() == want


def test_grid_sample_over_four_axes(target):
    assert_agrees(
        target, "reference", "GridSample", [normal(1, 2, 2, 3, 2, 3), normal(1, 2, 1, 2, 1, 4, scale=0.5)]
    )


def test_deformable_convolution(target):
    inputs = [
        normal(1, 4, 4, 5),
        normal(2, 2, 2, 3),
        normal(1, 48, 3, 2, scale=2),
        normal(2),
        normal(1, 24, 3, 2),
    ]
    attributes = {"group": 2, "offset_group": 4, "strides": [1, 2], "dilations": [2, 1], "pads": [1, 0, 0, 1]}
    assert_agrees(target, "reference", "DeformConv", inputs, **attributes)


@pytest.mark.parametrize("image", [(7,), (4, 3, 5)])
def test_deformable_convolution_without_offsets_is_a_convolution(target, image):
    rank = len(image)
    x, weights = normal(2, 3, *image), normal(4, 3, *[2] * rank)
    want = run_node(target, "Conv", [x, weights])
    offsets = np.zeros((2, 2**rank * rank, *want.shape[2:]), np.float32)
    assert_close(run_node(target, "DeformConv", [x, weights, offsets]), want, atol=1e-5)


@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("ratio", [0, 3])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(target, mode, ratio, transform):
    inputs = [normal(2, 19, 9, 11), regions(12, 20), codes(12, dtype=np.int64, low=0, high=1)]
    inputs[1][0] = 4  # an empty region
    attributes = {
        "output_height": 2,
        "output_width": 3,
        "spatial_scale": 0.5,
        "sampling_ratio": ratio,
        "mode": mode,
    }
    assert_agrees(
        target,
        "onnxruntime",
        "RoiAlign",
        inputs,
        opset=16,
        coordinate_transformation_mode=transform,
        **attributes,
    )


def test_roi_align_without_regions(target):
    y = run_node(
        target, "RoiAlign", [normal(1, 2, 3, 3), regions(0, 3), np.zeros(0, np.int64)], output_width=4
    )
    assert y.shape == (0, 2, 1, 4)


def test_max_roi_pool(target):
    rois = np.column_stack([np.arange(20, dtype=np.float32) % 2, np.rint(regions(20, 20))])
    attributes = {"pooled_shape": [2, 4], "spatial_scale": 0.5}
    assert_agrees(target, "onnxruntime", "MaxRoiPool", [normal(2, 19, 9, 11), rois], opset=21, **attributes)


@pytest.mark.parametrize("bins", [3, 7, 11])
def test_max_roi_pool_rounds_its_bins_in_float32(target, bins):
    """7 * (57 / 7) is just over 57, so the last bin takes one more pixel."""
    x = np.arange(128, dtype=np.float32).reshape(1, 1, 1, -1) * np.float32([1, -1]).reshape(1, 2, 1, 1)
    rois = np.float32([[0, 0, 0, right, 0] for right in range(120)])
    assert_agrees(target, "onnxruntime", "MaxRoiPool", [x, rois], opset=21, pooled_shape=[1, bins])


def test_roi_align_counts_its_samples_by_the_intended_scale(target):
    """20 times the float32 0.1 is just over 2, which in float64 would make three samples of two."""
    x, rois = normal(1, 2, 4, 4, dtype=np.float64), np.float64([[10, 10, 30, 30]])
    got = run_node(target, "RoiAlign", [x, rois, [0]], spatial_scale=0.1)
    assert_close(got, run_node(target, "RoiAlign", [x, rois / 10, [0]], sampling_ratio=2))


@pytest.mark.parametrize("limit", [0, 5, 2**31 - 1])
@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(target, centred, limit):
    boxes, scores = abs(regions(120, 10)).reshape(2, 60, 4), np.round(normal(2, 3, 60), 1)  # with ties
    inputs = [boxes, scores, np.array([limit]), np.array([0.3], np.float32), np.array([-0.5], np.float32)]
    assert_agrees(target, "onnxruntime", "NonMaxSuppression", inputs, center_point_box=centred)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64])
def test_doubling_long_rows(target, dtype):
    x = codes(2, 3, 71).astype(dtype)
    assert_close(
        run_node(target, "Resize", [x, None, [1.0, 2.0, 2.0]]), x.repeat(2, 1).repeat(2, 2), rtol=0, atol=0
    )


@pytest.mark.parametrize("colours", [2, 3, 7, 8, 9])
@pytest.mark.parametrize("size", [(5, 7), (23, 40)])
def test_resizing_interleaved_colours(target, size, colours):
    inputs = [normal(2, 11, 18, colours), None, None, [2, *size, colours]]
    assert_agrees(target, "onnxruntime", "Resize", inputs, mode="linear")


@pytest.mark.parametrize(
    ("strides", "dilations"), [([1, 1], [2, 3]), ([1, 2], [2, 1]), ([2, 1], [2, 2]), ([1, 1], [2, 7])]
)
def test_col2im_of_dilated_blocks(target, strides, dilations):
    image, block, pads = np.array([17, 20]), np.array([3, 2]), np.array([2, 0, 1, 3])
    positions = (image + pads[:2] + pads[2:] - (block - 1) * dilations - 1) // strides + 1
    columns = normal(2, 3 * 6, positions.prod())
    columns[0, 4, 7], columns[1, 0, 0], columns[1, -1, -1] = np.nan, np.inf, 1e30
    attributes = {"strides": strides, "dilations": dilations, "pads": pads.tolist()}
    got = run_node(target, "Col2Im", [columns, image, block], **attributes)
    want = np.zeros((2, 3, *(image + pads[:2] + pads[2:])))
    for (n, c, i, j, y, x), term in np.ndenumerate(columns.reshape(2, 3, *block, *positions)):
        want[n, c, y * strides[0] + i * dilations[0], x * strides[1] + j * dilations[1]] += term
    np.testing.assert_allclose(got, want[..., 2:-1, :-3], rtol=1e-6, atol=1e-6)


def test_col2im_adds_overlapping_blocks(target):
    attributes = {"strides": [2, 1], "dilations": [2, 3], "pads": [1, 0, 2, 1]}
    assert_agrees(target, "onnxruntime", "Col2Im", [normal(2, 18, 12), [6, 6], [3, 2]], **attributes)


@pytest.mark.parametrize(
    ("image", "block", "strides", "pads"),
    [
        ([9, 11], [3, 3], [1, 1], [1, 1, 1, 1]),
        ([12, 20], [2, 5], [2, 3], [0, 2, 1, 0]),
        ([67], [8], [2], [0, 0]),
        ([6, 7, 8], [2, 3, 1], [1, 2, 1], [0, 3, 0, 1, 3, 2]),
    ],
)
def test_col2im_sums_many_regular_blocks(target, image, block, strides, pads):
    rank = len(image)
    positions = [(image[i] + pads[i] + pads[rank + i] - block[i]) // strides[i] + 1 for i in range(rank)]
    columns = normal(2, 3 * int(np.prod(block)), int(np.prod(positions)))
    assert_agrees(target, "onnxruntime", "Col2Im", [columns, image, block], strides=strides, pads=pads)
