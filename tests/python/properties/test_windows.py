"""Convolution and pooling with drawn shapes and attributes, against NumPy and PyTorch."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import strategies as draws
from support.one_node import assert_right, freeze, one_node, run_node

from sardonyx.testing._matrix.dtypes import wide
from sardonyx.testing._matrix.formulas import windows

# Winograd's transforms lose a few bits more than a direct sum does.
CONVOLUTION_SLACK = {"float32": 8}


@st.composite
def convolutions(draw, transposed=False, symmetric=False):
    sizes, attributes = draw(draws.windows(symmetric=symmetric))
    (group, taken, made), dtype = draw(draws.channels()), draw(draws.floats)
    if transposed:
        sizes = [1 + size // 3 for size in sizes]
        attributes["output_padding"] = [draw(st.integers(0, s - 1)) for s in attributes["strides"]]
    x = draw(draws.numbers([draw(draws.batches), group * taken, *sizes], dtype))
    filters = [group * taken, made] if transposed else [group * made, taken]
    w = draw(draws.numbers(filters + attributes["kernel_shape"], dtype))
    bias = draw(st.none() | draws.numbers([group * made], dtype))
    return [x, w, bias], attributes | {"group": group}


@st.composite
def transposed_convolutions(draw, symmetric=False):
    inputs, attributes = draw(convolutions(transposed=True, symmetric=symmetric))
    window = {name: value for name, value in attributes.items() if name not in ("pads", "auto_pad")}
    full = np.array(windows.conv_transpose(inputs[0][:0], inputs[1], **window).shape[2:])
    if attributes.get("auto_pad", "").startswith("SAME"):
        assume(all(full >= np.multiply(inputs[0].shape[2:], attributes["strides"])))
    elif "pads" in attributes:
        assume(all(full > np.reshape(attributes["pads"], (2, -1)).sum(0)))
        if not symmetric and draw(st.booleans()):
            attributes = window | {
                "output_shape": [draw(st.integers(max(1, n - 3), n)) for n in full.tolist()]
            }
    return inputs, attributes


@st.composite
def pools(draw, symmetric=False):
    sizes, attributes = draw(draws.windows(pooling=True, symmetric=symmetric))
    shape = [draw(draws.batches), draw(st.sampled_from([1, 3, 17])), *sizes]
    return draw(draws.numbers(shape, draw(draws.floats), low=-4, high=1)), attributes


def check_convolution(target, op_type, inputs, attributes, want, constant_weights=False):
    dtype = inputs[0].dtype
    model, feeds = one_node(op_type, inputs, **attributes)
    if constant_weights:
        feeds = freeze(model, feeds, keep=["x0"])
    got = target.run(model, feeds)["y0"]
    assert_right(got, want, dtype, CONVOLUTION_SLACK.get(dtype.name, 1))


@draws.seeded(150)
@given(convolutions(), st.booleans())
def test_conv(target, drawn, constant_weights):
    inputs, attributes = drawn
    check_convolution(target, "Conv", *drawn, windows.conv(*inputs, **attributes), constant_weights)


@draws.seeded(120)
@given(transposed_convolutions(), st.booleans())
def test_conv_transpose(target, drawn, constant_weights):
    inputs, attributes = drawn
    want = windows.conv_transpose(*inputs, **attributes)
    check_convolution(target, "ConvTranspose", *drawn, want, constant_weights)


@pytest.mark.targets("cpu", "cuda*")
@draws.seeded(100)
@given(transposed_convolutions(), st.booleans(), st.sampled_from([[1], [0], [0, 1]]), draws.generators)
def test_what_is_not_finite_spoils_only_what_it_lands_on(target, drawn, constant_weights, spoiled, rng):
    inputs, attributes = drawn
    for operand in (inputs[index] for index in spoiled if inputs[index].size):
        operand.flat[rng.integers(operand.size)] = rng.choice([np.inf, -np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        want = windows.conv_transpose(*inputs, **attributes)
    check_convolution(target, "ConvTranspose", *drawn, want, constant_weights)


@draws.seeded(100)
@given(pools(), draws.flags)
def test_max_pool(target, drawn, storage_order):
    x, attributes = drawn
    values, places = windows.max_pool(x, storage_order, **attributes)
    assert_right(run_node(target, "MaxPool", [x], **attributes), values, x.dtype, slack=0)
    got = run_node(target, "MaxPool", [x], outputs=2, storage_order=storage_order, **attributes)
    assert_right(got[0], values, x.dtype, slack=0)
    assert_right(got[1], places, np.int64)


@draws.seeded(100)
@given(pools(), draws.flags)
def test_average_pool(target, drawn, count_include_pad):
    x, attributes = drawn[0], drawn[1] | {"count_include_pad": count_include_pad}
    got = run_node(target, "AveragePool", [x], **attributes)
    assert_right(got, windows.average_pool(x, **attributes), x.dtype)


@draws.seeded(50)
@given(pools(), st.integers(1, 3))
def test_lp_pool(target, drawn, p):
    x, attributes = drawn[0], drawn[1] | {"p": p}
    assert_right(run_node(target, "LpPool", [x], **attributes), windows.lp_pool(x, **attributes), x.dtype)


def in_pytorch(name, inputs, attributes, **arguments):
    import torch

    rank = inputs[0].ndim - 2
    tensors = [None if each is None else torch.from_numpy(wide(each)) for each in inputs]
    function = getattr(torch.nn.functional, f"{name}{rank}d")
    return function(
        *tensors, stride=attributes["strides"], padding=attributes["pads"][:rank], **arguments
    ).numpy()


@pytest.mark.heavy
@draws.seeded(60)
@given(convolutions(symmetric=True))
def test_conv_agrees_with_pytorch(target, drawn):
    attributes = drawn[1]
    want = in_pytorch("conv", *drawn, dilation=attributes["dilations"], groups=attributes["group"])
    check_convolution(target, "Conv", *drawn, want)


@pytest.mark.heavy
@draws.seeded(60)
@given(transposed_convolutions(symmetric=True))
def test_conv_transpose_agrees_with_pytorch(target, drawn):
    attributes = drawn[1]
    arguments = {"dilation": attributes["dilations"], "output_padding": attributes["output_padding"]}
    want = in_pytorch("conv_transpose", *drawn, groups=attributes["group"], **arguments)
    check_convolution(target, "ConvTranspose", *drawn, want)


@pytest.mark.heavy
@draws.seeded(60)
@given(pools(symmetric=True), draws.flags)
def test_pooling_agrees_with_pytorch(target, drawn, count_include_pad):
    x, attributes = drawn
    window = {"kernel_size": attributes["kernel_shape"], "ceil_mode": bool(attributes["ceil_mode"])}
    want = in_pytorch("max_pool", [x], attributes, dilation=attributes["dilations"], **window)
    assert_right(run_node(target, "MaxPool", [x], **attributes), want, x.dtype, slack=0)
    del attributes["dilations"]  # PyTorch's average has none
    want = in_pytorch("avg_pool", [x], attributes, count_include_pad=bool(count_include_pad), **window)
    got = run_node(target, "AveragePool", [x], count_include_pad=count_include_pad, **attributes)
    assert_right(got, want, x.dtype)
