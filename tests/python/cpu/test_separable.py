"""Pointwise and depthwise convolutions that the CPU runs as one kernel."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx as sx
from sardonyx.testing import assert_close, get_target

ACTIVATIONS = {
    "none": lambda x, y: [helper.make_node("Identity", [x], [y])],
    "relu6": lambda x, y: [helper.make_node("Clip", [x, "zero", "six"], [y])],
    "silu": lambda x, y: [
        helper.make_node("Sigmoid", [x], [y + "s"]),
        helper.make_node("Mul", [x, y + "s"], [y]),
    ],
}


def block(
    channels,
    wide,
    taps=3,
    stride=1,
    pads=(1, 1, 1, 1),
    activation="relu6",
    projects=True,
    outputs=("y",),
    stem=None,
):
    rng = np.random.default_rng(0)
    constants = {"zero": np.float32(0), "six": np.float32(6)}

    def conv(x, y, shape, **attributes):
        constants[y + "w"] = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        constants[y + "b"] = rng.standard_normal(shape[0], np.float32)
        return helper.make_node("Conv", [x, y + "w", y + "b"], [y], **attributes)

    first = stem or {"kernel_shape": (1, 1)}
    nodes = [
        conv("x", "e", (wide, channels, *first["kernel_shape"]), **first),
        *ACTIVATIONS[activation]("e", "expanded"),
        conv("expanded", "d", (wide, 1, taps, taps), group=wide, strides=[stride] * 2, pads=pads),
        *ACTIVATIONS[activation]("d", "filtered" if projects else "y"),
    ]
    if projects:
        keeps_size = not stem and stride == 1 and pads[0] + pads[2] == pads[1] + pads[3] == taps - 1
        nodes.append(conv("filtered", "p", (channels, wide, 1, 1)))
        nodes.append(helper.make_node("Add", ["p", "x" if keeps_size else "six"], ["y"]))
    graph = helper.make_graph(
        nodes,
        "block",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", channels, "h", "w"])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def image(*shape):
    return {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}


BLOCKS = {
    "usual": {"channels": 8, "wide": 48},
    "ragged": {"channels": 5, "wide": 35, "activation": "silu"},
    "strided": {"channels": 8, "wide": 64, "stride": 2, "pads": (0, 0, 1, 1)},
    "five": {"channels": 4, "wide": 40, "taps": 5, "pads": (2, 2, 2, 2), "activation": "none"},
    "five-strided": {
        "channels": 4,
        "wide": 40,
        "taps": 5,
        "stride": 2,
        "pads": (1, 2, 2, 2),
        "projects": False,
    },
    "seven": {
        "channels": 4,
        "wide": 32,
        "taps": 7,
        "pads": (3, 3, 3, 3),
        "projects": False,
        "activation": "silu",
    },
    "overpadded": {"channels": 4, "wide": 24, "taps": 2, "pads": (5, 3, 4, 6)},
    "stem": {
        "channels": 3,
        "wide": 32,
        "stem": {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1)},
    },
    "uneven-stem": {
        "channels": 15,
        "wide": 43,
        "projects": False,
        "activation": "silu",
        "stem": {"kernel_shape": (2, 3), "strides": (3, 1), "pads": (4, 0, 0, 3)},
    },
    "same-stem": {
        "channels": 1,
        "wide": 16,
        "stride": 2,
        "stem": {"kernel_shape": (3, 3), "strides": (2, 2), "auto_pad": "SAME_UPPER"},
    },
    "heavy": {"channels": 160, "wide": 500},
}


@pytest.mark.parametrize("name", BLOCKS)
def test_agrees_with_onnxruntime_at_any_size_and_gives_the_same_bits_on_any_threads(name):
    model = block(**BLOCKS[name])
    ours = [sx.load(model, threads=threads) for threads in (1, 2, 5)]
    for batch, height, width in [(1, 31, 60), (3, 7, 7), (1, 3, 9), (2, 15, 2)]:
        feeds = image(batch, BLOCKS[name]["channels"], height, width)
        results = [engine.run(feeds)["y"] for engine in ours]
        assert "SeparableConv" in ours[0].explain(feeds)
        assert_close(results[0], get_target("onnxruntime").run(model, feeds)["y"], atol=1e-4, rtol=1e-4)
        assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["usual", "ragged", "seven", "stem"])
def test_rounds_and_spreads_nan_as_the_separate_kernels_do(name, precision, monkeypatch):
    model, feeds = block(**BLOCKS[name]), image(2, BLOCKS[name]["channels"], 14, 14)
    feeds["x"][0, 0, 5, 13] = np.nan
    fused = sx.load(model, precision=precision).run(feeds)["y"]
    monkeypatch.setenv("SARDONYX_SKIP_PASSES", "target")
    separate = sx.load(model, precision=precision)
    assert "SeparableConv" not in separate.explain(feeds)
    np.testing.assert_array_equal(fused, separate.run(feeds)["y"])


def test_keeps_a_tensor_that_something_else_reads():
    model, feeds = block(8, 48, outputs=("y", "filtered")), image(1, 8, 9, 9)
    ours, theirs = sx.load(model).run(feeds), get_target("onnxruntime").run(model, feeds)
    for name in ("y", "filtered"):
        assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["usual", "seven", "stem"])
def test_the_profile_counts_every_stage_s_arithmetic(name):
    model, feeds = block(**BLOCKS[name]), image(2, BLOCKS[name]["channels"], 14, 11)
    fused, plain = (sx.load(model, optimize=optimize).profile(feeds).rows for optimize in (True, False))
    assert sum(row.flops for row in fused) == sum(row.flops for row in plain) > 0
