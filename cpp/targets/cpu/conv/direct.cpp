// Convolution as a matrix product: a row for each output pixel, and a segment of it for each tap.
#include "targets/cpu/conv/algorithms.h"
#include "targets/cpu/conv/window_rows.h"

namespace sardonyx::cpu {
namespace {

// A task takes runs of at least so many pixels in all, to repay fetching its panel.
constexpr int64_t kRunPixels = 4 * kRowMultiple;
// So much of the panel stays in L2 while they all use it.
constexpr int64_t kPieceBytes = 192 << 10;

}  // namespace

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

void append_run(std::vector<PixelRun>& runs, PixelRun run) {
  while (run.count > 0) {
    if (runs.empty() || runs.back().first + runs.back().count != run.first || runs.back().count == kRunPixels)
      runs.push_back({run.first, 0});
    const int64_t count = std::min(run.count, kRunPixels - runs.back().count);
    runs.back().count += count;
    run = {run.first + count, run.count - count};
  }
}

void convolve_runs(const Geometry& geometry, std::span<const PixelRun> runs, const std::byte* zeros,
                   const FactorTypes& types, const Panels& weights, const Output& output, Stream& stream) {
  if (runs.empty()) return;
  std::vector<std::span<const PixelRun>> batches;
  for (size_t begin = 0, end = 0; begin < runs.size(); begin = end) {
    for (int64_t pixels = 0; end < runs.size() && pixels < kRunPixels;) pixels += runs[end++].count;
    batches.push_back(runs.subspan(begin, end - begin));
  }
  const WindowRows windows(geometry, geometry.last().taps, types.width, zeros, false);
  const int64_t piece = std::max<int64_t>(kPieceBytes / weights.segment_bytes, 1);
  ScratchLayout layout;
  const auto tables = layout.add<std::byte>(kRunPixels * windows.scratch_per_row());
  const auto buffer = layout.add<float>(2 * kRunPixels * weights.width);
  const Scratch scratch = stream.thread_scratch(layout.bytes());

  stream.pool().run(std::ssize(batches) * weights.count, [&](int64_t task, int thread) {
    const int64_t panel = task / std::ssize(batches), column = panel * weights.width;
    Product product{.b_pitch = weights.step_bytes,
                    .panel_vectors = static_cast<int>(weights.width / types.loop->lanes),
                    .c_pitch = output.is_direct() ? output.pitch() : weights.width * types.width,
                    .columns = std::min(weights.width, geometry.filters - column),
                    .depth = geometry.channels};
    for (int64_t tap = 0; tap < windows.segments(); tap += piece) {
      product.b = weights.at(0, panel) + tap * weights.segment_bytes;
      product.segments = std::min(piece, windows.segments() - tap);
      product.accumulates = tap > 0;
      const bool is_last = tap + piece >= windows.segments();
      float* sums = buffer.in(scratch.of(thread));
      for (const PixelRun run : batches[task % std::ssize(batches)]) {
        windows.fetch(0, run.first, run.count, tables.in(scratch.of(thread)), product);
        product.table += tap * product.table_pitch;
        product.rows = run.count;
        product.c = output.is_direct() ? static_cast<void*>(output.place(run.first, column)) : sums;
        if (is_last) product.finish = output.finish_at(run.first, column);
        types.packed_loop->multiply(product);
        if (is_last) output.store(sums, weights.width, run.first, run.count, column, product.columns);
        sums += run.count * weights.width;
      }
    }
  });
}

}  // namespace sardonyx::cpu
