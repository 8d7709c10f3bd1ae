// Convolution with fewer multiplications along the last axis alone, for any rank, length of kernel, stride
// and dilation. A line of the kernel is cut into pieces; the pieces and the other axes' taps are more depth.
#pragma once

#include <array>

#include "targets/cpu/conv/algorithms.h"
#include "targets/cpu/conv/winograd_guard.h"
#include "targets/cpu/isa/line_winograd.h"

namespace sardonyx::cpu {

// By the outputs in a tile; absent where that form must not run.
using LineChecks = std::array<std::optional<TileCheck>, kMostLineOutputs + 1>;
// For a kernel of `lines` lines of `taps` taps, which must be more than twice the stride.
LineChecks line_winograd_checks(const WinogradGuard& guard, int64_t lines, int64_t taps, int64_t stride,
                                int64_t channels);

// The outputs in a tile that cost least; or 0 if the direct algorithm does.
int line_winograd_outputs(const Geometry& geometry, const FactorTypes& types, const LineChecks& checks);

size_t line_winograd_shared_bytes(const Geometry& geometry, int outputs, const Panels& weights);

// As convolve_winograd.
std::vector<PixelRun> convolve_line_winograd(const Geometry& geometry, int outputs, const TileCheck& check,
                                             const std::byte* zeros, const FactorTypes& types,
                                             const Panels& weights, const Output& output, std::byte* shared,
                                             Stream& stream);

}  // namespace sardonyx::cpu
