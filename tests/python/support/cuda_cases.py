"""Small models that between them reach every CUDA kernel, at sizes that cross its tiles and thresholds."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from onnx import numpy_helper
from support.text_models import ints, text_model

F16, F32, F64, BF16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16


@dataclass
class Case:
    """`inputs` maps each name to a function of a random generator. `kernels` must show in explain()."""

    kernels: str
    body: str
    inputs: dict
    outputs: str = "y"
    environment: dict = field(default_factory=dict)
    constants: tuple = ()  # the inputs that are initializers

    def build(self, seed=0):
        random = np.random.default_rng(seed)
        feeds = {name: make(random) for name, make in self.inputs.items()}
        weights = [numpy_helper.from_array(feeds.pop(name), name) for name in self.constants]
        model = text_model(self.body, feeds, self.outputs, dynamic=True)
        model.graph.initializer.extend(weights)
        model.opset_import.add(domain="com.microsoft", version=1)
        return model, feeds


def normal(*shape, dtype=F32):
    return lambda random: random.standard_normal(shape).astype(dtype)


def whole(*shape, low=-3, high=4, dtype=F32):
    """Small integers: sums of them are exact in any order, and there are many ties."""
    return lambda random: random.integers(low, high, shape).astype(dtype)


def indices(*shape, extent, dtype=np.int64):
    return whole(*shape, low=-extent, high=extent, dtype=dtype)


def flags(*shape, share=0.5):
    return lambda random: random.random(shape) < share


def spoiled(make, *values):
    """With each of the values in a few places."""

    def spoil(random):
        x = make(random)
        for value in values:
            x.flat[random.integers(0, x.size, 3)] = value
        return x

    return spoil


def case(kernels, body, outputs="y", libraries=True, constants="", **inputs):
    environment = {} if libraries else {"SARDONYX_CUDA_LIBRARIES": "0"}
    return Case(kernels, body, inputs, outputs, environment, tuple(constants))


def powers_of_two(*shape, dtype=F32):
    return lambda random: (2.0 ** random.integers(-3, 1, shape)).astype(dtype)


def n_bits(kernels, rows, depth, columns, block, bits=4, dtype=F32, zero_points=None):
    """Every weight and every sum is exact."""
    blocks = -(-depth // block)
    form = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
    return case(
        kernels,
        f"y = com.microsoft.MatMulNBits <{form}> (x, w, s{', z' if zero_points else ''})",
        constants="wsz" if zero_points else "ws",
        x=whole(rows, depth, dtype=dtype),
        w=whole(columns, blocks, block * bits // 8, low=0, high=256, dtype=np.uint8),
        s=powers_of_two(columns, blocks, dtype=dtype),
        **({"z": zero_points} if zero_points else {}),
    )


NAN, INF = np.nan, np.inf
ODD_START = ints("s", [1]) + ints("e", [-3]) + ints("l", [-1]) + "u = Slice(x, s, e, l) "
AXIS_0, AXIS_1 = ints("k", [0]), ints("k", [1])

CASES = {
    "map-packed": case(
        "Map", "t = Mul(x, b) u = Add(t, c) y = Gelu(u)", x=normal(9, 256), b=normal(256), c=normal(9, 1)
    ),
    "map-float16": case(
        "Map", "t = Mul(x, x) u = Sub(t, x) y = Cast <to = 17> (u)", x=normal(3, 1024, dtype=F16)
    ),
    "map-misaligned": case("Map", ODD_START + "y = Neg(u)", x=normal(5, 260)),
    "map-with-tail": case("Map", "y = Add(x, x)", x=whole(70_001, dtype=np.int8)),
    "map-positions": case("Map", "y = Trilu(x)", x=normal(40, 64, dtype=F64)),
    "map-math": case(
        "Map",
        "a = Tan(x) b = Asinh(a) c = Erf(b) d = Acos(c) e = Pow(d, x) "
        "f = Log(e) g = Sigmoid(f) y = Mod <fmod = 1> (g, d)",
        x=lambda random: random.random(50),
    ),
    "transpose": case("Transpose", "y = Transpose <perm = [2, 1, 0]> (x)", x=normal(37, 3, 70, dtype=F16)),
    "transpose-fused": case(
        "Transpose", "t = Transpose(x) y = Sub(b, t)", x=normal(45, 33), b=normal(33, 45)
    ),
    "transpose-complex": case("Transpose", "y = Transpose(x)", x=normal(17, 35, dtype=np.complex128)),
    "concat": case("Map", "y = Concat <axis = 1> (x, b, x)", x=normal(40, 32), b=normal(40, 4)),
    "reduce-short-rows": case("ReduceRows", AXIS_1 + "y = ReduceMean(x, k)", x=normal(300, 5)),
    "reduce-long-rows": case("ReduceRows", AXIS_1 + "y = ReduceMax(x, k)", x=spoiled(normal(7, 2000), NAN)),
    "reduce-stretches": case("MergeStretches", AXIS_1 + "y = ReduceSum(x, k)", x=whole(2, 20_000)),
    "reduce-columns": case("ReduceColumns", AXIS_0 + "y = ReduceMin(x, k)", x=normal(50, 72, dtype=BF16)),
    "reduce-column-stretches": case(
        "ReduceColumns MergeStretches", AXIS_0 + "y = ReduceSum(x, k)", x=whole(900, 11, dtype=np.int64)
    ),
    "reduce-nothing": case("ReduceRows", AXIS_1 + "y = ReduceMax(x, k)", x=whole(4, 0, dtype=np.int8)),
    "argmax-ties": case(
        "MergeStretches", "y = ArgMax <axis = 1, select_last_index = 1> (x)", x=whole(3, 5001)
    ),
    "argmin-columns": case("ReduceColumns", "y = ArgMin <axis = 0> (x)", x=spoiled(whole(70, 40), NAN)),
    "scan-short-rows": case(
        "Scan",
        "k = Constant <value_int = 0> () y = CumSum <exclusive = 1, reverse = 1> (x, k)",
        x=whole(11, 50, dtype=np.int32),
    ),
    "scan-stretches": case(
        "ReduceRows Scan", "k = Constant <value_int = 1> () y = CumSum(x, k)", x=whole(2, 18_000)
    ),
    "nonzero-small": case("Compact", "y = NonZero(x)", x=spoiled(whole(3, 5, 7, low=0, high=2), NAN, -0.0)),
    "nonzero-stretches": case("ReduceRows Compact", "y = NonZero(x)", x=flags(40, 1000, share=0.1)),
    "softmax-short-rows": case("Softmax", "y = Softmax(x)", x=spoiled(normal(70, 13), NAN, INF, -INF)),
    "softmax-past-registers": case("Softmax", "y = LogSoftmax(x)", x=normal(2, 5000)),
    "layer-norm": case(
        "Normalize",
        "y = LayerNormalization(x, g, b)",
        x=normal(5, 768, dtype=F16),
        g=normal(768, dtype=F16),
        b=normal(768, dtype=F16),
    ),
    "rms-norm": case(
        "Normalize", "y = RMSNormalization(x, g)", x=normal(3, 301, dtype=F64), g=normal(301, dtype=F64)
    ),
    "gather-rows": case(
        "Gather", "y = Gather(x, i)", x=normal(20, 64, dtype=F16), i=indices(3, 7, extent=20)
    ),
    "gather-elements": case(
        "Gather",
        "y = GatherElements <axis = 1> (x, i)",
        x=normal(6, 9),
        i=indices(6, 50, extent=9, dtype=np.int32),
    ),
    "resize": case(
        "Gather",
        ints("s", [1, 2, 9, 13]) + 'y = Resize <mode = "linear"> (x, "", "", s)',
        x=normal(1, 2, 5, 6),
    ),
    "rotary": case(
        "Map",
        "y = RotaryEmbedding(x, c, s, p)",
        x=normal(2, 2, 3, 8),
        c=normal(5, 4),
        s=normal(5, 4),
        p=whole(2, 3, low=0, high=5, dtype=np.int64),
    ),
    "scatter-last-wins": case(
        "MergeRuns ApplyUpdates",
        "y = ScatterElements(x, i, u)",
        x=normal(300),
        i=indices(2500, extent=300),
        u=normal(2500),
    ),
    "scatter-slices": case(
        "SortTiles ApplyUpdates",
        'y = ScatterND <reduction = "add"> (x, i, u)',
        x=normal(6, 64, dtype=F16),
        i=indices(20, 1, extent=6),
        u=normal(20, 64, dtype=F16),
    ),
    "topk-short-rows": case(
        "SortTiles TakeSorted",
        ints("k", [5]) + "y, z = TopK <largest = 0> (x, k)",
        "yz",
        x=whole(90, 13, dtype=np.int64),
    ),
    "topk-merged": case(
        "MergeRuns",
        ints("k", [1100]) + "y, z = TopK(x, k)",
        "yz",
        x=spoiled(whole(2, 2100, low=-99, high=99), NAN, -0.0, -INF),
    ),
    "matvec": case(
        "ReduceRows", "y = Gemm <transB = 1> (x, w, b)", x=whole(1, 200), w=whole(30, 200), b=whole(30)
    ),
    "vecmat": case(
        "ReduceColumns", "y = MatMul(x, w)", x=whole(1, 90, dtype=F16), w=whole(90, 64, dtype=F16)
    ),
    "vectors-float16": case(
        "MultiplyVectors",
        "t = MatMul(x, w) y = Add(t, b)",
        constants="wb",
        x=whole(1, 1096, dtype=F16),
        w=whole(1096, 37, dtype=F16),
        b=whole(37, dtype=F16),
    ),
    "vectors-odd-depth": case(
        "MultiplyVectors", "y = Gemm <transB = 1> (x, w)", x=whole(3, 7), w=spoiled(whole(33, 7), NAN, INF)
    ),
    "vectors-4-bit": n_bits("MultiplyVectors", 1, 2112, 9, 32, dtype=F16),
    "vectors-4-bit-zero-points": n_bits(
        "MultiplyVectors", 6, 72, 13, 16, zero_points=whole(13, 3, low=0, high=256, dtype=np.uint8)
    ),
    "vectors-2-bit": n_bits("MultiplyVectors", 2, 128, 5, 64, bits=2, zero_points=powers_of_two(5, 2)),
    "vectors-signed-4-bit": case(
        "MultiplyVectors",
        "v = DequantizeLinear <axis = 0, block_size = 16> (w, s) y = MatMul(x, v)",
        constants="ws",
        x=whole(1, 96),
        w=whole(96, 50, low=-8, high=8, dtype=ml_dtypes.int4),
        s=powers_of_two(6, 50),
    ),
    "vectors-signed-bytes": case(
        "MultiplyVectors",
        "v = DequantizeLinear <axis = 1> (w, s, z) y = MatMul(x, v)",
        constants="wsz",
        x=whole(2, 100),
        w=whole(100, 70, low=-128, high=128, dtype=np.int8),
        s=powers_of_two(70),
        z=whole(70, low=-128, high=128, dtype=np.int8),
    ),
    "prompt-4-bit": n_bits("Dequantize cuBLASLt", 70, 128, 120, 32, dtype=F16),
    "prompt-8-bit": n_bits("Dequantize Multiply", 17, 32, 20, 16, bits=8),
    "matmul-tiles": case(
        "Multiply",
        "t = MatMul(x, w) u = Add(t, b) y = Relu(u)",
        x=whole(2, 35, 37),
        w=whole(37, 68),
        b=whole(68),
    ),
    "matmul-integers": case(
        "Multiply",
        "y = MatMulInteger(x, w)",
        x=whole(3, 9, 20, dtype=np.int8),
        w=whole(3, 20, 11, dtype=np.int8),
    ),
    "matmul-float64": case(
        "Multiply",
        "y = Gemm <transA = 1, transB = 1> (x, w)",
        x=normal(19, 66, dtype=F64),
        w=normal(9, 19, dtype=F64),
    ),
    "matmul-library": case(
        "cuBLASLt", "y = MatMul(x, w)", x=whole(2, 60, 100, dtype=F16), w=whole(100, 90, dtype=F16)
    ),
    "matmul-library-epilogue": case(
        "cuBLASLt Map",
        "y = Gemm <transA = 1, transB = 1, alpha = 0.5> (x, w, b)",
        x=whole(100, 120, dtype=BF16),
        w=whole(90, 100, dtype=BF16),
        b=whole(90, dtype=BF16),
    ),
    "matmul-library-batches": case(
        "cuBLASLt",
        "t = Transpose <perm = [0, 2, 1, 3]> (x) y = MatMul(t, w)",
        x=whole(2, 70, 3, 50),
        w=whole(3, 50, 60),
    ),
    "matmul-without-library": case(
        "Multiply",
        "y = MatMul(x, w)",
        libraries=False,
        x=whole(128, 64, dtype=F16),
        w=whole(64, 128, dtype=F16),
    ),
    "conv-tiles": case(
        "Multiply",
        "y = Conv <group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 3]> (x, w, b)",
        x=whole(2, 6, 9, 8),
        w=whole(24, 3, 3, 2),
        b=whole(24),
    ),
    "conv-bytes": case(
        "Multiply",
        "y = ConvInteger <pads = [1, 2, 0, 1]> (x, w, z)",
        constants="wz",
        x=whole(1, 3, 5, 6, low=0, high=256, dtype=np.uint8),
        w=whole(9, 3, 3, 3, dtype=np.int8),
        z=whole(low=1, high=99, dtype=np.uint8),
    ),
    "conv-depthwise": case(
        "Convolve",
        "y = Conv <group = 5, pads = [1, 1, 1, 1, 1, 1]> (x, w)",
        x=whole(1, 5, 4, 5, 6, dtype=F16),
        w=whole(10, 1, 3, 3, 3, dtype=F16),
    ),
    "conv-library": case(
        "cuDNN",
        "t = Conv <group = 2, strides = [1, 2], dilations = [2, 1], pads = [2, 1, 2, 1]> (x, w, b) "
        "y = Relu(t)",
        x=whole(2, 32, 12, 23, dtype=F16),
        w=whole(32, 16, 3, 3, dtype=F16),
        b=whole(32, dtype=F16),
    ),
    "conv-library-1d": case(
        "cuDNN", "y = Conv <pads = [2, 2]> (x, w)", x=whole(1, 32, 210), w=whole(32, 32, 5)
    ),
    "conv-transpose": case(
        "", "y = ConvTranspose <strides = [2, 2]> (x, w)", x=whole(1, 3, 4, 5), w=whole(3, 2, 3, 3)
    ),
    "max-pool": case(
        "Pool",
        "y, z = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]> (x)",
        "yz",
        x=whole(2, 3, 9, 8),
    ),
    "average-pool-packed": case(
        "Pool",
        "t = Transpose <perm = [0, 3, 1, 2]> (x) "
        "y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (t)",
        x=normal(1, 9, 9, 16),
    ),
    "attention-causal": case(
        "Attend",
        "y = Attention <is_causal = 1> (q, k, v)",
        q=normal(1, 2, 70, 8),
        k=normal(1, 1, 70, 8),
        v=normal(1, 1, 70, 12),
    ),
    "attention-masked": case(
        "Attend",
        "y = Attention(q, k, v, m)",
        q=normal(2, 1, 5, 20, dtype=F16),
        k=normal(2, 1, 3, 20, dtype=F16),
        v=normal(2, 1, 3, 130, dtype=F16),
        m=flags(2, 1, 5, 3, share=0.4),
    ),
    "attention-added-mask": case(
        "Attend",
        "y = Attention(q, k, v, m)",
        q=normal(1, 1, 5, 4),
        k=normal(1, 1, 66, 4),
        v=normal(1, 1, 66, 3),
        m=spoiled(normal(5, 66), -INF),
    ),
    "attention-decoding": case(
        "AttendAlongKeys",
        "y = Attention(q, k, v)",
        q=normal(1, 4, 1, 72, dtype=F16),
        k=normal(1, 2, 300, 72, dtype=F16),
        v=normal(1, 2, 300, 136, dtype=F16),
    ),
    "attention-few-queries": case(
        "AttendAlongKeys",
        "y = Attention <softcap = 2.0> (q, k, v, m)",
        q=normal(2, 1, 3, 5),
        k=normal(2, 1, 129, 5),
        v=spoiled(normal(2, 1, 129, 19), NAN),
        m=flags(2, 1, 3, 129, share=0.01),
    ),
    "attention-soft-cap": case(
        "Attend",
        "y = Attention <softcap = 1.5> (q, k, v)",
        q=normal(1, 1, 6, 4),
        k=normal(1, 1, 9, 4),
        v=normal(1, 1, 9, 4),
    ),
}
