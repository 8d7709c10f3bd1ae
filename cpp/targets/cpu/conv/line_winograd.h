// Convolution with fewer multiplications along the last axis alone, for any rank, length of kernel, stride
// and dilation. A line of the kernel is cut into pieces; the pieces and the other axes' taps are more depth.
#pragma once

#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/matmul/multiplication.h"

namespace sardonyx::cpu {

// The outputs in a tile that cost least; or 0 if the direct algorithm does. By shape alone.
int line_winograd_outputs(const Geometry& geometry, const FactorTypes& types);

size_t line_winograd_shared_bytes(const Geometry& geometry, int outputs, const Panels& weights);

// `zeros` is as long as a pixel. False if a sum was not finite: the transforms spread a NaN or an infinity
// to its neighbours, so the output must then be computed directly.
bool convolve_line_winograd(const Geometry& geometry, int outputs, const std::byte* zeros,
                            const FactorTypes& types, const Panels& weights, const Output& output,
                            std::byte* shared, Stream& stream);

}  // namespace sardonyx::cpu
