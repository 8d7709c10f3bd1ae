"""Sardonyx: an ONNX engine for every operator, opset and dtype."""

from sardonyx import _tensor as _tensor
from sardonyx import ops as ops
from sardonyx._argwhere import argwhere as argwhere
from sardonyx._core import Tensor as Tensor
from sardonyx._dtypes import DType as DType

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
