// The microkernels for integers: whole lanes, and two int16 that are neighbours in depth.
#include "targets/cpu/gemm/isa/tiling.h"

SARDONYX_EXPORT_MICROKERNEL(Int32Gemm, PlainMath<uint32_t>)
SARDONYX_EXPORT_MICROKERNEL(Int64Gemm, PlainMath<uint64_t>)
SARDONYX_EXPORT_MICROKERNEL(Int16Pairs, PairMath)
SARDONYX_EXPORT_MICROKERNEL(Int8Weights, Int8PairMath)
