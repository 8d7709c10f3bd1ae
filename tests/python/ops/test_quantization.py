"""Quantization's corners: short blocks, parameters per row and column, bit streams, and every GGUF format."""

import numpy as np
import pytest
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS
from support.one_node import run_node
from support.peers import assert_agrees, codes, normal

from sardonyx.testing import assert_close

pytestmark = pytest.mark.targets("cpu", "cuda*")


@pytest.mark.parametrize(("length", "block"), [(8, 4), (9, 4), (3, 4), (5, 1), (0, 2)])
@pytest.mark.parametrize("axis", [0, -1])
def test_blocks(target, axis, length, block):
    def along(count):
        return (count, 3) if axis == 0 else (3, count)

    x, blocks = normal(*along(length), scale=20), along(-(-length // block))
    scale, zero = abs(normal(*blocks)) + np.float32(0.1), codes(*blocks, dtype=np.int8)
    wide_scale, wide_zero = (p.repeat(block, axis).take(range(length), axis) for p in (scale, zero))
    want = np.clip(np.rint(x / wide_scale) + wide_zero, -128, 127)
    y = run_node(target, "QuantizeLinear", [x, scale, zero], axis=axis, block_size=block)
    assert_close(y, want.astype(np.int8))
    back = run_node(target, "DequantizeLinear", [y, scale, zero], axis=axis, block_size=block)
    assert_close(back, (want - wide_zero) * wide_scale, rtol=0, atol=0)


def test_quantizing_saturates_beyond_int32_and_rounds_before_the_zero_point(target):
    x = np.array([-np.inf, -1e20, 0.5, 1.5, 1e20, np.inf], np.float32)
    y = run_node(target, "QuantizeLinear", [x, np.array(1, np.float32), np.array(3, np.uint8)])
    assert y.tolist() == [0, 0, 3, 5, 255, 255]


@pytest.mark.parametrize(
    ("a", "a_zero", "b", "b_zero"),
    [
        ((3, 3), (3,), (3, 3), (3,)),
        ((2, 3, 40), (2, 3, 1), (2, 40, 5), (2, 1, 5)),
        ((2, 3, 40), (), (40, 5), (5,)),
        ((40,), (1,), (2, 40, 5), (2, 1, 5)),
        ((3, 40), (3,), (40,), ()),
    ],
)
def test_zero_points_per_row_and_per_column(target, a, a_zero, b, b_zero):
    a, a_zero, b, b_zero = codes(*a), codes(*a_zero), codes(*b, dtype=np.int8), codes(*b_zero, dtype=np.int8)
    rows = a_zero[:, None] if a_zero.ndim == 1 and a.ndim > 1 else a_zero
    want = (a.astype(np.int32) - rows) @ (b.astype(np.int32) - b_zero)
    assert_close(run_node(target, "MatMulInteger", [a, b, a_zero, b_zero]), want)


def test_integer_convolution_pads_with_the_zero_point(target):
    inputs = [codes(2, 4, 5, 5), codes(6, 2, 3, 3), codes(), codes(seed=1)]
    assert_agrees(target, "onnxruntime", "ConvInteger", inputs, tolerance=0, group=2, pads=[2, 1, 0, 1])


GROUPINGS = [{"bits": bits} for bits in range(1, 9)] + [
    {"radix": radix, "group_size": size}
    for radix, size in [(3, 5), (5, 1), (7, 11), (256, 4), (256, 7), (3, 39), (2, 8)]
]


@pytest.mark.parametrize(("word", "code"), [(np.uint8, 2), (np.uint32, 12)])
@pytest.mark.parametrize("grouping", GROUPINGS, ids=str)
def test_packing_is_one_little_endian_number(target, grouping, word, code):
    radix, size = grouping.get("radix") or 1 << grouping["bits"], grouping.get("group_size", 1)
    width, x = (radix**size - 1).bit_length(), codes(83, 2, high=radix - 1)
    length = -(-(-(-len(x) // size) * width) // np.iinfo(word).bits) * np.dtype(word).itemsize
    numbers = [
        sum(d * radix ** (i % size) << i // size * width for i, d in enumerate(row)) for row in x.T.tolist()
    ]
    want = np.stack([np.frombuffer(number.to_bytes(length, "little"), word) for number in numbers], axis=1)
    assert_close(run_node(target, "Pack", [x], opset=29, axis=0, output_type=code, **grouping), want)
    assert_close(run_node(target, "Unpack", [want, np.array(len(x))], opset=29, axis=0, **grouping), x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random scales include infinity and NaN
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_gguf_format(target, name):
    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    x = codes(24 * size)
    x[:4], x[size : size + 4] = (0, 1, 127, 255), (1, 128, 255, 0)
    attributes = {"format": name, "shape": [12, 2 * elements]}
    assert_agrees(target, "reference", "DequantizePacked", [x], tolerance=0, opset=29, **attributes)
