// The microkernels for floats. Narrow weights are widened in registers.
#include "targets/cpu/gemm/isa/tiling.h"

SARDONYX_EXPORT_MICROKERNEL(Float32Gemm, PlainMath<float>)
SARDONYX_EXPORT_MICROKERNEL(Float64Gemm, PlainMath<double>)
SARDONYX_EXPORT_MICROKERNEL(BFloat16Weights, BFloat16Math)
SARDONYX_EXPORT_MICROKERNEL(Float16Weights, Float16Math)
