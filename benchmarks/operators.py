"""Times single operators against ONNX Runtime, from Python, after checking that the outputs agree.

The engines take turns. A turn is a few milliseconds of calls in a row, and each figure is the median call of
the quickest turn. Threads may spin within a turn, and have gone to sleep before the next.
"""

import argparse
import os
import re
import statistics
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from rich.console import Console
from rich.table import Table

import sardonyx as sx

OPSET = 21
SPIN_MICROSECONDS = 1000
TURN_SECONDS = 0.004

# Activations of a CNN, of a transformer, of its feed-forward layer and of its attention.
IMAGE = (1, 64, 112, 112)
TOKENS = (4, 128, 768)
HIDDEN = (1, 128, 3072)
SCORES = (4, 12, 128, 128)


@dataclass
class Random:
    """An input that is fed, or a weight. Any other input of a case is a constant as it stands."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = -3
    high: float = 3
    constant: bool = False

    def draw(self, generator):
        values = generator.uniform(self.low, self.high, self.shape)
        return values > 0 if self.dtype == "bool" else values.astype(self.dtype)


def x(*shape, **options):
    return Random(shape, **options)


def weight(*shape, **options):
    return Random(shape, constant=True, **options)


def positive(*shape, **options):
    return Random(shape, low=0.1, **options)


def indices(*shape, below):
    return Random(shape, "int64", 0, below)


def codes(*shape):
    return x(*shape, dtype="uint8", low=0, high=255)


def case(operator, *inputs, note="", outputs=1, **attributes):
    return f"{operator} {note}".strip(), operator, inputs, outputs, attributes


f32 = np.float32
UNARY = "Relu LeakyRelu Elu Sigmoid HardSigmoid HardSwish Softplus Tanh Erf Gelu Exp Sin Cos Abs Neg Floor"
CASES = [
    *(case(operator, x(*HIDDEN)) for operator in UNARY.split()),
    *(case(operator, positive(*HIDDEN)) for operator in ("Log", "Sqrt", "Reciprocal")),
    case("Gelu", x(*HIDDEN), approximate="tanh", note="tanh"),
    case("Clip", x(*IMAGE), f32(0), f32(6)),
    case("PRelu", x(*IMAGE), weight(64, 1, 1)),
    case("Add", x(*TOKENS), x(*TOKENS)),
    case("Add", x(*TOKENS), weight(768), note="bias"),
    case("Add", x(*TOKENS, dtype="float16"), x(*TOKENS, dtype="float16"), note="float16"),
    case("Add", x(*TOKENS, dtype="int64"), x(*TOKENS, dtype="int64"), note="int64"),
    case("Sub", x(1, 224, 224, 3), weight(3), note="3 channels last"),
    case("Mul", x(*IMAGE), x(1, 64, 1, 1), note="per channel"),
    case("Div", x(*TOKENS), positive(4, 128, 1), note="per row"),
    case("Max", x(*TOKENS), x(*TOKENS)),
    case("Max", *[codes(256, 1024)] * 2, note="uint8"),
    case("Pow", x(*TOKENS), f32(2), note="square"),
    case("Pow", positive(*TOKENS), f32(1.7)),
    case("Greater", x(*TOKENS), x(*TOKENS)),
    case("Equal", x(*TOKENS, dtype="int64"), np.int64(0), note="int64"),
    case("And", x(*SCORES, dtype="bool"), x(*SCORES, dtype="bool")),
    case("Not", x(*SCORES, dtype="bool")),
    case("Where", x(4, 1, 128, 128, dtype="bool"), x(*SCORES), f32(-1e4)),
    case("Cast", x(*TOKENS), to=onnx.TensorProto.FLOAT16, note="to float16"),
    case("Cast", codes(*IMAGE), to=onnx.TensorProto.FLOAT, note="from uint8"),
    case("QuantizeLinear", x(*IMAGE), f32(0.03), np.uint8(128)),
    case("DequantizeLinear", codes(*IMAGE), f32(0.03), np.uint8(128)),
    case("Softmax", x(*SCORES)),
    case("Softmax", x(1, 21, 128, 128), axis=1, note="channels"),
    case("Softmax", x(8192, 10), note="10 classes"),
    case("LogSoftmax", x(8, 32000)),
    case("LayerNormalization", x(*TOKENS), weight(768), weight(768)),
    case("InstanceNormalization", x(*IMAGE), weight(64), weight(64)),
    case("GroupNormalization", x(1, 320, 32, 32), weight(320), weight(320), num_groups=32),
    case("BatchNormalization", x(*IMAGE), weight(64), weight(64), weight(64), positive(64, constant=True)),
    case("ReduceSum", x(*TOKENS), [1], note="middle"),
    case("ReduceSum", x(*IMAGE), note="all"),
    case("ReduceMean", x(*TOKENS), [-1]),
    case("ReduceMax", x(*SCORES), [-1]),
    case("ReduceMax", x(*IMAGE), [1], note="channels"),
    case("ReduceL2", x(*TOKENS), [-1]),
    case("ArgMax", x(8, 32000), axis=-1),
    case("ArgMax", x(1, 21, 128, 128), axis=1, note="channels"),
    case("TopK", x(8, 32000), [50], outputs=2),
    case("TopK", x(1, 25200), [1000], outputs=2, note="1000"),
    case("CumSum", x(512, 768), np.int64(1)),
    case("MaxPool", x(*IMAGE), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    case("MaxPool", x(1, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4, note="5x5"),
    case("AveragePool", x(1, 128, 56, 56), kernel_shape=[2, 2], strides=[2, 2]),
    case("GlobalAveragePool", x(8, 2048, 7, 7)),
    case("Resize", x(1, 64, 56, 56), None, f32([1, 1, 2, 2]), note="nearest"),
    case("Resize", x(1, 64, 56, 56), None, f32([1, 1, 2, 2]), mode="linear", note="linear"),
    case("Transpose", x(1024, 768)),
    case("Transpose", x(4, 128, 12, 64), perm=[0, 2, 1, 3], note="heads"),
    case("Transpose", x(*IMAGE), perm=[0, 2, 3, 1], note="to channels last"),
    case("Transpose", x(1, 416, 416, 3), perm=[0, 3, 1, 2], note="3 channels first"),
    case("DepthToSpace", x(1, 64, 64, 64), blocksize=2, mode="CRD"),
    case("Concat", x(1, 128, 56, 56), x(1, 64, 56, 56), axis=1),
    case("Split", x(4, 128, 2304), axis=-1, num_outputs=3, outputs=3),
    case("Slice", x(1, 3, 640, 640), [0, 0], [640, 640], [2, 3], [2, 2], note="step 2"),
    case("Pad", x(*IMAGE), [0, 0, 1, 1, 0, 0, 1, 1]),
    case("Pad", x(*IMAGE), [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect", note="reflect"),
    case("Expand", x(4, 1, 1, 128), [4, 12, 128, 128]),
    case("Tile", x(1, 128, 768), [4, 1, 1]),
    case("Trilu", x(*SCORES)),
    case("Gather", weight(8000, 768), indices(4, 128, below=8000), note="embedding"),
    case("Gather", x(512, 768), indices(256, below=768), axis=1, note="columns"),
    case("GatherElements", x(512, 768), indices(512, 256, below=768), axis=1),
    case("GatherND", x(64, 64, 64), indices(4096, 2, below=64)),
    case("ScatterElements", x(512, 768), indices(512, 64, below=768), x(512, 64), axis=1, reduction="add"),
    case("ScatterND", x(2048, 256), np.arange(0, 2048, 4)[:, None], x(512, 256)),
    case("OneHot", indices(512, below=1000), np.int64(1000), f32([0, 1])),
    case("NonZero", x(512, 768, dtype="bool")),
    case("MatMul", x(128, 768), weight(768, 768)),
    case("Gemm", x(1, 2048), weight(1000, 2048), weight(1000), transB=1),
    case("Conv", x(1, 64, 56, 56), weight(64, 64, 3, 3), pads=[1] * 4),
    case("Conv", x(1, 32, 20000), weight(1, 32, 7), note="one filter"),
]
# The manual's known slow spots.
SLOW_SPOTS = [
    case("Col2Im", x(1, 288, 3136), [56, 56], [3, 3], pads=[1] * 4),
    case("Col2Im", x(1, 288, 3136), [56, 56], [3, 3], pads=[2] * 4, dilations=[2, 2], note="dilated"),
    case("ConvTranspose", x(1, 64, 128, 128), weight(64, 3, 3, 3), strides=[2, 2], note="3 filters"),
    case("CumSum", x(256, 1024), np.int64(0), note="outer axis"),
    case("Tanh", x(256, 1024, dtype="float64"), note="float64"),
    case("MatMulInteger", codes(12, 128, 64), codes(12, 64, 128), np.uint8(3), np.uint8(7)),
    case("MatMulInteger", codes(12, 1, 64), codes(12, 64, 500), np.uint8(3), np.uint8(7), note="one row"),
    case("MatMul", x(1024, 3), x(3, 1024), note="depth 3"),
    case("Conv", x(1, 96, 28, 28), weight(96, 3, 3, 3), group=32, note="groups of 3"),
    case("Conv", x(1, 1, 48000), weight(512, 1, 10), strides=[5], note="large result"),
    case("GridSample", x(8, 32, 80, 80), x(8, 300, 4, 2, low=-1, high=1)),
    case("Resize", x(1, 3, 1080, 1920), None, None, [1, 3, 270, 240], mode="linear", note="shrinking"),
]


def build(operator, inputs, outputs, attributes):
    """A model of one node, and its feeds."""
    generator = np.random.default_rng(0)
    names = ["" if given is None else f"input{i}" for i, given in enumerate(inputs)]
    feeds, constants = {}, []
    for name, given in zip(names, inputs, strict=True):
        is_random = isinstance(given, Random)
        value = given.draw(generator) if is_random else np.asarray(given)
        if is_random and not given.constant:
            feeds[name] = value
        elif name:
            constants.append(onnx.numpy_helper.from_array(value, name))
    results = [f"output{i}" for i in range(outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, names, results, **attributes)],
        operator,
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for name, v in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        constants,
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=10)
    return model.SerializeToString(), feeds


def load_peer(model, threads):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def turn(call):
    time.sleep(2e-6 * SPIN_MICROSECONDS)
    times = []
    while len(times) < 3 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(model, feeds, threads, rounds):
    """Seconds per call: ours, then the peer's."""
    ours = partial(sx.load(model, threads=threads).run, feeds)
    theirs = partial(load_peer(model, threads).run, None, feeds)
    for actual, expected in zip(ours().values(), theirs(), strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max(), strict=True
        )
    return np.min([(turn(ours), turn(theirs)) for _ in range(rounds)], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--slow-spots", action="store_true", help="take the cases that are known to be slow")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    table = Table("operator", "input", "Sardonyx µs", "ONNX Runtime µs", "speed-up", box=None)
    ratios = []
    for name, operator, inputs, outputs, attributes in SLOW_SPOTS if arguments.slow_spots else CASES:
        if not re.search(arguments.pattern, name):
            continue
        model, feeds = build(operator, inputs, outputs, attributes)
        ours, theirs = measure(model, feeds, arguments.threads, arguments.rounds)
        ratios.append(theirs / ours)
        shape = "x".join(map(str, inputs[0].shape))
        table.add_row(name, shape, f"{1e6 * ours:.0f}", f"{1e6 * theirs:.0f}", f"{ratios[-1]:.2f}x")
    if not ratios:
        parser.error(f"no case matches {arguments.pattern!r}")
    console = Console(width=100)
    console.print(table)
    mean = statistics.geometric_mean(ratios)
    console.print(f"{len(ratios)} cases: geometric mean {mean:.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
