// The microkernels whose step is one dot-product instruction.
#include "targets/cpu/gemm/isa/dots.h"

SARDONYX_EXPORT_MICROKERNEL(ByteDots, ByteDotMath)
SARDONYX_EXPORT_MICROKERNEL(SignedByteDots, SignedByteDotMath)
SARDONYX_EXPORT_MICROKERNEL(BFloat16Dots, BFloat16DotMath)
SARDONYX_EXPORT_MICROKERNEL(ShortDots, ShortDotMath)
