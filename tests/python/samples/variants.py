"""The catalog's models as ONNX Runtime's own tools quantize, narrow and optimise them."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from samples import catalog


def four_bits(source: Path, path: Path, accuracy_level: int = 4) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=accuracy_level
    )
    quantizer.process()
    path.write_bytes(quantizer.model.model.SerializeToString())


def _float16(source: Path, path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path.write_bytes(convert_float_to_float16(onnx.load(source), keep_io_types=True).SerializeToString())


def _optimised(source: Path, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    path.write_bytes(optimize_model(str(source), "bert", opt_level=0).model.SerializeToString())


def _dynamic_int8(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, path)


def _static_int8(form: str, activations: str = "QUInt8") -> Callable[[Path, Path], None]:
    def quantize(source: Path, path: Path) -> None:
        from onnxruntime import quantization

        class Images:
            def __init__(self) -> None:
                self.images = list(np.random.default_rng(1).standard_normal((2, 1, 3, 224, 224), np.float32))

            def get_next(self) -> object:
                return {"image": self.images.pop()} if self.images else None

        # Without VNNI, ONNX Runtime's sums saturate unless the weights keep to 7 bits.
        quantization.quantize_static(
            source,
            path,
            Images(),
            quant_format=quantization.QuantFormat[form],
            per_channel=True,
            reduce_range=activations == "QUInt8",
            activation_type=quantization.QuantType[activations],
        )

    return quantize


_CONVERTERS: dict[str, Callable[[Path, Path], None]] = {
    "int4": four_bits,
    "int4-exact": lambda source, path: four_bits(source, path, accuracy_level=0),
    "float16": _float16,
    "optimised": _optimised,
    "qdq": _static_int8("QDQ"),
    "qdq-signed": _static_int8("QDQ", "QInt8"),  # The quantizer's default.
    "int8": _dynamic_int8,
    "qlinear": _static_int8("QOperator"),
}


def cached(name: str, make: Callable[[Path], None]) -> Path:
    path = catalog.CACHE / f"{name}.onnx"
    if not path.exists():
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        catalog.CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        make(partial)
        partial.replace(path)
    return path


def model_path(name: str, variant: str) -> Path:
    if (name, variant) == ("minilm", "int8"):
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(catalog.MINILM[0], "onnx/model_quantized.onnx"))
    return cached(f"{name}-{variant}", lambda path: _CONVERTERS[variant](catalog.model_path(name), path))
