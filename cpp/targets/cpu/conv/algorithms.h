// The ways to compute a convolution. Each is given an input that its loops can read where it lies.
#pragma once

#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/matmul/multiplication.h"

namespace sardonyx::cpu {

// A matrix product whose rows are read through a table of addresses. `zeros` is as long as a pixel, or with
// `whole_windows` as a window's line, which must then lie inside the input's and have no gaps.
// `skips_zeros` leaves out the padding's products where it can, and needs finite weights.
void convolve_direct(const Geometry& geometry, bool whole_windows, const std::byte* zeros, bool skips_zeros,
                     const FactorTypes& types, const RightFactor& weights, const Output& output,
                     Stream& stream);

// Consecutive pixels of the output.
struct PixelRun {
  int64_t first;
  int64_t count;
};
void append_run(std::vector<PixelRun>& runs, PixelRun run);  // in order; joins it to the last if they touch

// The same sums for some pixels alone, of one group and with float32 arithmetic.
void convolve_runs(const Geometry& geometry, std::span<const PixelRun> runs, const std::byte* zeros,
                   const FactorTypes& types, const Panels& weights, const Output& output, Stream& stream);

// One filter for each channel, which reads that channel or its small group. The weights are a single panel.
void convolve_depthwise(const Geometry& geometry, const FactorTypes& types, const Panels& weights, int group,
                        const Output& output, Stream& stream);

}  // namespace sardonyx::cpu
