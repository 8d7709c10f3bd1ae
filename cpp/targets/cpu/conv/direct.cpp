// Convolution as a matrix product: a row for each output pixel, and a segment of it for each tap.
#include "targets/cpu/conv/algorithms.h"
#include "targets/cpu/conv/window_rows.h"

namespace sardonyx::cpu {

void convolve_direct(const Geometry& geometry, bool whole_windows, const std::byte* zeros, bool skips_zeros,
                     const FactorTypes& types, const RightFactor& weights, const Output& output,
                     Stream& stream) {
  const int64_t taps = geometry.last().taps;
  const WindowRows rows(geometry, whole_windows ? 1 : taps, size_of(types.operand), zeros, skips_zeros);
  multiply({.rows = geometry.output_lines() * geometry.last().positions,
            .groups = geometry.groups,
            .columns = geometry.filters,
            .segments = rows.segments(),
            .depth = geometry.channels * (whole_windows ? taps : 1)},
           types, rows, weights, output, stream);
}

}  // namespace sardonyx::cpu
