"""Sardonyx: an ONNX engine for every operator, opset and dtype."""

import importlib as _importlib
import typing as _typing

# The engine calls these two. They are imported now for the sake of `fork`: see _imports.
from sardonyx import _cuda as _cuda
from sardonyx import _foreign as _foreign
from sardonyx import _imports
from sardonyx import _tensor as _tensor
from sardonyx import ops as ops
from sardonyx._argwhere import argwhere as argwhere
from sardonyx._core import Tensor as Tensor
from sardonyx._custom import CustomOp as CustomOp
from sardonyx._dtypes import DType as DType
from sardonyx._errors import Error as Error
from sardonyx._errors import InputError as InputError
from sardonyx._errors import ModelError as ModelError
from sardonyx._errors import OutOfMemoryError as OutOfMemoryError
from sardonyx._errors import TargetError as TargetError
from sardonyx._errors import TimeoutError as TimeoutError
from sardonyx._errors import ToleranceError as ToleranceError
from sardonyx._errors import UnsupportedError as UnsupportedError
from sardonyx._generate.language_model import LanguageModel as LanguageModel
from sardonyx._model import Model as Model
from sardonyx._model import load as load
from sardonyx._profile import Profile as Profile
from sardonyx._read.types import ValueInfo as ValueInfo
from sardonyx._targets import TargetInfo as TargetInfo
from sardonyx._targets import targets as targets

if _typing.TYPE_CHECKING:
    from sardonyx import backend as backend
    from sardonyx import ort as ort
    from sardonyx import testing as testing
    from sardonyx._convert import Conversion as Conversion
    from sardonyx._convert import convert as convert
    from sardonyx.testing import verify as verify

bool = DType.bool
int2 = DType.int2
int4 = DType.int4
int8 = DType.int8
int16 = DType.int16
int32 = DType.int32
int64 = DType.int64
uint2 = DType.uint2
uint4 = DType.uint4
uint8 = DType.uint8
uint16 = DType.uint16
uint32 = DType.uint32
uint64 = DType.uint64
float4_e2m1fn = DType.float4_e2m1fn
float6_e2m3fn = DType.float6_e2m3fn
float6_e3m2fn = DType.float6_e3m2fn
float8_e4m3fn = DType.float8_e4m3fn
float8_e4m3fnuz = DType.float8_e4m3fnuz
float8_e5m2 = DType.float8_e5m2
float8_e5m2fnuz = DType.float8_e5m2fnuz
float8_e8m0fnu = DType.float8_e8m0fnu
float16 = DType.float16
bfloat16 = DType.bfloat16
float32 = DType.float32
float64 = DType.float64
complex64 = DType.complex64
complex128 = DType.complex128
string = DType.string


_LAZY_MODULES = ("backend", "ort", "testing", "torch")


def _import(module: str) -> _typing.Any:
    with _imports.importing():
        return _importlib.import_module(module)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES, "Conversion", "convert", "verify"})


def __getattr__(name: str) -> _typing.Any:
    """The parts that take time to import are imported when they are first used."""
    if name in _LAZY_MODULES:
        return _import(f"sardonyx.{name}")
    if name in ("Conversion", "convert"):
        return getattr(_import("sardonyx._convert"), name)
    if name == "verify":
        return _import("sardonyx.testing").verify
    if name == "__version__":
        return _import("importlib.metadata").version("sardonyx")
    raise AttributeError(f"module 'sardonyx' has no attribute {name!r}")
