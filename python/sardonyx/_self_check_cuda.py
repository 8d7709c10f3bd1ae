"""The self-check's further branches on CUDA: tensor cores, hardware conversions and graph replay."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from sardonyx._core import Tensor
from sardonyx._model import Model
from sardonyx._self_check import Array, SelfCheck, _Value
from sardonyx.testing._matrix.dtypes import code
from sardonyx.testing._matrix.formulas import scalar, windows

_FORMATS = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


class CudaSelfCheck(SelfCheck):
    """Its 16-bit and 8-bit branches have dtypes of their own, so it is not for a model with a `precision`."""

    def replayed(self, model: Model) -> dict[str, Array]:
        """The results of a replay whose feeds and results have all moved since the graph was captured."""
        blank = {name: np.zeros_like(x) for name, x in self.feeds.items()}
        kept: list[Mapping[str, Any]] = []
        for feeds in (blank, blank, self.feeds):
            kept.append({name: Tensor(x).to(model.target) for name, x in feeds.items()})
            kept.append(model.run(kept[-1], as_tensors=True))
        return {name: y.to("cpu").numpy() for name, y in kept[-1].items()}

    def declined(self, model: Model) -> list[str]:
        """The kernels that a library would not run, or not all of, each with the reason."""
        return sorted(
            {
                f"{event.kernel} ({event.detail})"
                for event in model._events(self.feeds)
                if "; " in event.detail
            }
        )

    def _tolerance(self, name: str, precision: str | None) -> float:
        own = super()._tolerance(name, "float16") if name.startswith("float16_") else 0
        return max(own, super()._tolerance(name, precision))

    def _branches(self) -> dict[str, _Value]:
        return (
            super()._branches()
            | self._half_products()
            | self._half_attention()
            | self._bytes()
            | self._conversions()
        )

    def _half(self, *shape: int, scale: float = 1) -> Array:
        return (self._normal(*shape) * scale).astype(np.float16)

    def _half_products(self) -> dict[str, _Value]:
        def conv(x: _Value) -> _Value:
            parameters = [
                self._constant(self._half(32, 32, 3, 3, scale=1 / 17)),
                self._constant(self._half(32)),
            ]
            return self._node(
                "Conv", [x, *parameters], lambda *a: windows.conv(*a, pads=[1] * 4), pads=[1] * 4
            )

        def linear(x: _Value) -> _Value:
            y = self._node("MatMul", [x, self._constant(self._half(128, 128, scale=1 / 11))], np.matmul)
            return self._node("Add", [y, self._constant(self._half(128))], np.add)

        def relu(x: _Value) -> _Value:
            return self._node("Relu", [x], lambda a: np.maximum(a, 0))

        def by_4_bits(x: _Value) -> _Value:
            codes = self._random.integers(-8, 8, (128, 128)).astype(ml_dtypes.int4)
            parts = [self._constant(codes), self._constant(self._half(4, 128, scale=1 / 32))]
            weights = self._node(
                "DequantizeLinear", parts, lambda a, b: a * b.repeat(32, 0), axis=0, block_size=32
            )
            return self._node("MatMul", [x, weights], np.matmul)

        # A library's ReLU must keep these.
        pixels, rows = self._half(1, 32, 16, 16), self._half(64, 128)
        pixels.flat[0] = rows.flat[0] = np.nan
        image, tokens = relu(conv(self._input("half_image", pixels))), self._input("half_tokens", rows)
        row = self._input("half_row", self._half(1, 128))
        return {
            "float16_residual_block": relu(self._node("Add", [conv(image), image], np.add)),
            "float16_residual_product": relu(self._node("Add", [linear(tokens), tokens], np.add)),
            "float16_gelu": self._node(
                "Gelu", [linear(tokens)], lambda a: a * (1 + scalar.erf(a / math.sqrt(2))) / 2
            ),
            "float16_row": linear(row),
            "float16_4_bit_row": by_4_bits(row),
            "float16_4_bit_prompt": by_4_bits(tokens),
        }

    def _half_attention(self) -> dict[str, _Value]:
        def attention(q: Array, k: Array, v: Array, mask: Array) -> Array:
            with np.errstate(invalid="ignore"):
                return np.asarray(np.nan_to_num(scalar.softmax(q @ k.swapaxes(2, 3) / 8 + mask)) @ v)

        def plain(mask: Any) -> Any:
            return lambda q, k, v: attention(q, k, v, mask)

        query = self._input("half_query", self._half(1, 8, 256, 64))
        cache = [self._input(f"half_{name}", self._half(1, 1, 256, 64)) for name in ("key", "value")]
        mask = self._half(256, 256)
        mask[100] = -np.inf
        causal = np.triu(np.full((256, 256), -np.inf), 1)
        step = self._input("half_step", self._half(1, 8, 1, 64))
        return {
            "float16_attention": self._node(
                "Attention", [query, *cache, self._input("half_mask", mask)], attention
            ),
            "float16_causal_attention": self._node("Attention", [query, *cache], plain(causal), is_causal=1),
            "float16_long_cache": self._node("Attention", [step, *cache], plain(0)),
        }

    def _bytes(self) -> dict[str, _Value]:
        def codes(dtype: Any, low: int, high: int, *shape: int) -> Array:
            return self._random.integers(low, high, shape).astype(dtype)

        def halved(x: _Value) -> _Value:
            return self._node("DequantizeLinear", [x, self._constant(np.array(0.5, np.float32))], np.multiply)

        integers = [
            self._input("byte_rows", codes(np.uint8, 0, 256, 64, 128)),
            self._constant(codes(np.int8, -128, 128, 128, 128)),
        ]
        floats = [
            self._input("float8_rows", codes(_FORMATS[2], -8, 9, 64, 128)),
            self._constant(codes(_FORMATS[2], -8, 9, 128, 128)),
        ]
        return {
            "int8_tensor_cores": self._node("MatMulInteger", integers, np.matmul),
            "float8_product": self._node("MatMul", [halved(x) for x in floats], np.matmul),
        }

    def _conversions(self) -> dict[str, _Value]:
        """Ties between the numbers of each format, and their neighbours: there and back, compared exactly."""
        outputs = {}
        for dtype in _FORMATS:
            name, bits = np.dtype(dtype).name, np.dtype(dtype).itemsize * 8
            with np.errstate(invalid="ignore"):
                numbers = np.arange(1 << bits).astype(f"uint{bits}").view(dtype).astype(np.float32)
            numbers = np.unique(numbers[np.isfinite(numbers)])
            ties = (numbers[1:] / 2 + numbers[:-1] / 2)[:: 1 if bits == 8 else 61]
            x = np.concatenate(
                [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), numbers[[0, -1]]]
            )
            narrow = self._node("Cast", [self._input(f"to_{name}", x)], np.asarray, to=code(np.dtype(dtype)))
            wide = self._node("Cast", [narrow], np.asarray, to=1)
            expected = self._input(f"as_{name}", x.astype(dtype).astype(np.float32))
            equal = self._node("Equal", [wide, expected], lambda a, _: np.ones_like(a))
            outputs[f"{name}_rounding"] = self._node("Cast", [equal], np.asarray, to=6)
        return outputs
