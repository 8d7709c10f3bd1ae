"""The network of `sardonyx run`: a seeded branch for each fast path, with its answer in NumPy's float64."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from sardonyx._dtypes import DType
from sardonyx.testing._matrix.dtypes import code
from sardonyx.testing._matrix.formulas import scalar, windows

Array = NDArray[Any]

# Of an output's largest element. Float32 stays about 20 times inside it; one wrong weight is outside.
_TOLERANCE = 3e-5
_NARROW_ROUNDINGS = 8


@dataclass(frozen=True)
class _Value:
    name: str
    array: Array


class SelfCheck:
    """`model` gives `expected` on `feeds`. Each output is named for the path that it takes."""

    def __init__(self) -> None:
        self.feeds: dict[str, Array] = {}
        self.expected: dict[str, Array] = {}
        self._graph = onnx.GraphProto(name="self-check")
        self._random = np.random.default_rng(0)
        for name, value in self._branches().items():
            self._graph.node.append(helper.make_node("Identity", [value.name], [name]))
            self._graph.output.append(helper.make_empty_tensor_value_info(name))
            self.expected[name] = value.array
        self.model = helper.make_model(
            self._graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11
        )

    def wrong_outputs(self, results: Mapping[str, Array], precision: str | None = None) -> list[str]:
        def is_right(name: str, got: Array, want: Array) -> bool:
            largest = np.abs(want[np.isfinite(want)]).max()
            allowed = self._tolerance(name, precision) * largest if got.dtype.kind != "i" else 0
            return got.shape == want.shape and np.allclose(
                got.astype(np.float64), want, 0, allowed, equal_nan=True
            )

        return [name for name, want in self.expected.items() if not is_right(name, results[name], want)]

    def _tolerance(self, name: str, precision: str | None) -> float:
        epsilon = float(ml_dtypes.finfo(DType(precision or "float32").numpy).eps)
        return max(_TOLERANCE, _NARROW_ROUNDINGS * epsilon)

    def _branches(self) -> dict[str, _Value]:
        return self._convolutions() | self._sequences() | self._quantized()

    def _convolutions(self) -> dict[str, _Value]:
        stem = self._conv(self._input("image", self._normal(1, 3, 47, 47)), 32, (3, 3), strides=[2, 2])
        x = self._conv(self._conv(stem, 32, (3, 3), group=32), 32, (1, 1))
        square, lines = self._conv(x, 32, (3, 3)), self._conv(x, 32, (1, 5))
        joined = self._node("Concat", [square, lines], lambda *each: np.concatenate(each, 1), axis=1)
        window: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2]}
        pooled = self._node("MaxPool", [joined], lambda a: windows.max_pool(a, **window)[0], **window)
        # Winograd's tiles at the edge of the blank must be computed directly.
        half_blank = self._input("half_blank", self._normal(1, 16, 14, 14) * (np.arange(14) > 6))
        return {
            "separable": x,
            "winograd": self._conv(x, 16, (3, 3)),
            "winograd_along_lines": self._conv(x, 32, (1, 7)),
            "winograd_beside_zeros": self._conv(half_blank, 32, (3, 3)),
            "direct": self._conv(x, 16, (3, 3), strides=[2, 2]),
            "depthwise": self._conv(x, 32, (5, 5), group=32, strides=[2, 2]),
            "concat_and_pool": self._conv(pooled, 8, (1, 1)),
        }

    def _sequences(self) -> dict[str, _Value]:
        tokens = self._input("tokens", self._normal(1, 64, 128))

        def normalized(a: Array, scale: Array) -> Array:
            return np.asarray(
                (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 1e-5) * scale
            )

        x = self._node("LayerNormalization", [tokens, self._constant(self._normal(128))], normalized)
        query, key, value = (self._linear(x, 64) for _ in range(3))
        keys = self._node("Transpose", [key], lambda a: a.swapaxes(1, 2), perm=[0, 2, 1])

        def attention(queries: _Value) -> _Value:
            scores = self._node("MatMul", [queries, keys], np.matmul)
            scaled = self._node("Mul", [scores, self._constant(np.array(0.125, np.float32))], np.multiply)
            return self._node("MatMul", [self._node("Softmax", [scaled], scalar.softmax), value], np.matmul)

        def gelu(a: Array) -> Array:
            return np.asarray(a * (1 + scalar.erf(a / math.sqrt(2))) / 2)

        def recurrence(steps: Array, w: Array, r: Array) -> Array:
            states = [np.zeros((steps.shape[1], r.shape[1]))]
            for step in steps:
                states.append(np.tanh(step @ w[0].T + states[-1] @ r[0].T))
            return np.stack(states[1:])[:, None]

        cell = [self._constant(self._normal(1, 32, 32) / 8) for _ in range(2)]
        steps = self._input("steps", self._normal(9, 2, 32))
        return {
            "attention": attention(query),
            "decoding": attention(self._input("query", self._normal(1, 1, 64))),
            "feed_forward": self._node("Gelu", [self._linear(tokens, 160)], gelu),
            "softmax": self._node("Softmax", [tokens], scalar.softmax),
            "recurrent": self._node("RNN", [steps, *cell], recurrence, hidden_size=32),
        }

    def _quantized(self) -> dict[str, _Value]:
        def codes(dtype: Any, low: int, high: int, *shape: int) -> Array:
            return self._random.integers(low, high, shape).astype(dtype)

        def by_4_bits(name: str, rows: int) -> _Value:
            parts = [codes(ml_dtypes.int4, -8, 8, 128, 48), (self._normal(4, 48) / 8)]
            weights = self._node(
                "DequantizeLinear",
                [self._constant(part) for part in parts],
                lambda steps, scales: steps * scales.repeat(32, 0),
                axis=0,
                block_size=32,
            )
            return self._node("MatMul", [self._input(name, self._normal(rows, 128)), weights], np.matmul)

        def by_bfloat16(x: _Value) -> _Value:
            narrow = self._constant(self._normal(128, 160).astype(ml_dtypes.bfloat16))
            return self._node("MatMul", [x, self._node("Cast", [narrow], np.asarray, to=1)], np.matmul)

        pixels = self._input("bytes", codes(np.uint8, 0, 256, 1, 32, 8, 8))
        return {
            "4_bit_row": by_4_bits("row", 1),
            "4_bit_rows": by_4_bits("rows", 24),
            "16_bit_weights": by_bfloat16(self._input("features", self._normal(8, 128))),
            "integer_product": self._node(
                "MatMulInteger", [pixels, self._constant(codes(np.int8, -64, 64, 8, 32))], np.matmul
            ),
            "integer_conv": self._node(
                "ConvInteger", [pixels, self._constant(codes(np.int8, -128, 128, 32, 32, 3, 3))], windows.conv
            ),
        }

    def _conv(self, x: _Value, filters: int, taps: tuple[int, int], group: int = 1, **window: Any) -> _Value:
        shape = (filters, x.array.shape[1] // group, *taps)
        parameters = [self._normal(*shape) / math.sqrt(math.prod(shape[1:])), self._normal(filters) / 4 + 0.5]
        window |= {"pads": [size // 2 for size in taps] * 2, "group": group}
        y = self._node(
            "Conv", [x, *map(self._constant, parameters)], lambda *a: windows.conv(*a, **window), **window
        )
        return self._node("Relu", [y], lambda a: np.maximum(a, 0))

    def _linear(self, x: _Value, width: int) -> _Value:
        depth = x.array.shape[-1]
        y = self._node(
            "MatMul", [x, self._constant(self._normal(depth, width) / math.sqrt(depth))], np.matmul
        )
        return self._node("Add", [y, self._constant(self._normal(width))], np.add)

    def _normal(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32)

    def _input(self, name: str, array: Array) -> _Value:
        self._graph.input.append(helper.make_tensor_value_info(name, code(array.dtype), array.shape))
        self.feeds[name] = array
        return _Value(name, array.astype(np.float64))

    def _constant(self, array: Array) -> _Value:
        self._graph.initializer.append(numpy_helper.from_array(array, f"w{len(self._graph.initializer)}"))
        return _Value(self._graph.initializer[-1].name, array.astype(np.float64))

    def _node(
        self, op_type: str, inputs: list[_Value], formula: Callable[..., Array], **attributes: Any
    ) -> _Value:
        name = f"{op_type}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, [x.name for x in inputs], [name], **attributes))
        return _Value(name, formula(*(x.array for x in inputs)))
