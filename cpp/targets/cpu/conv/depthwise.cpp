// Shares out a depthwise convolution by pieces of output lines.
#include "targets/cpu/isa/depthwise.h"

#include "targets/cpu/conv/algorithms.h"

namespace sardonyx::cpu {
namespace {

// A piece's sums stay in L1 or close to it. Its length is a multiple of the loops' tile.
constexpr int64_t kPieceBytes = 16 << 10;
constexpr int64_t kPixelMultiple = 14;
constexpr int64_t kGrainProducts = 32 << 10;

}  // namespace

void convolve_depthwise(const Geometry& geometry, const FactorTypes& types, const Panels& weights, int group,
                        const Output& output, Stream& stream) {
  const auto convolve = loops<DepthwiseLoops>(types.isa).convolve[static_cast<int>(types.arithmetic)];
  const SlidingAxis& axis = geometry.last();
  const int64_t channels = geometry.groups * geometry.filters, line_count = geometry.outer_taps();
  const int64_t most = divide_up(kPieceBytes, channels * types.width);
  const int64_t piece = std::min(
      axis.positions, round_up(divide_up(axis.positions, divide_up(axis.positions, most)), kPixelMultiple));
  const int64_t pieces = divide_up(axis.positions, piece);
  const int64_t list_bytes = round_up(line_count * static_cast<int64_t>(sizeof(std::byte*)), kAlignment);
  const Scratch scratch =
      stream.thread_scratch(list_bytes + (output.is_direct() ? 0 : piece * channels * types.width));

  const int64_t grain = divide_up(kGrainProducts, piece * channels * line_count * axis.taps * group);
  stream.pool().split(geometry.output_lines() * pieces, grain, [&](int64_t begin, int64_t end, int thread) {
    const auto** lines = scratch.of<const std::byte*>(thread);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t line = task / pieces, first = task % pieces * piece;
      const int64_t count = std::min(piece, axis.positions - first), row = line * axis.positions + first;
      std::byte* const sums = output.is_direct() ? output.place(row, 0) : scratch.of(thread) + list_bytes;
      geometry.find_lines(line, types.width, lines);
      convolve({.lines = lines,
                .line_count = line_count,
                .width = axis.extent,
                .pixel_pitch = axis.pitch,
                .first = first * axis.stride - axis.pad,
                .stride = axis.stride,
                .dilation = axis.dilation,
                .taps = axis.taps,
                .weights = weights.data,
                .weight_pitch = weights.width,
                .output = sums,
                .output_pitch = channels,
                .count = count,
                .channels = channels,
                .group = group,
                .finish = output.finish_at(row, 0)});
      output.store(sums, channels, row, count, 0, channels);
    }
  });
}

}  // namespace sardonyx::cpu
