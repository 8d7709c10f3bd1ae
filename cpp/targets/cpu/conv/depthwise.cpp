#include "targets/cpu/conv/depthwise.h"

#include "targets/cpu/conv/isa/depthwise.h"

namespace sardonyx::cpu {
namespace {

// A piece's sums stay in L1 or close to it. Its length is a multiple of the loops' tile.
constexpr int64_t kPieceBytes = 16 << 10;
constexpr int64_t kPixelMultiple = 14;
// Shorter lines are no quicker without their dilation.
constexpr int64_t kFewestPixels = 4;
constexpr int64_t kDepthwiseGrain = 32 << 10;

// At stride 1, the outputs that lie `dilation` apart read only inputs that do too, as an undilated line.
// `shifted` has room for the line's list.
void convolve_by_phase(void (*convolve)(const DepthwiseLine&), const DepthwiseLine& line, int64_t input_width,
                       int64_t width, const std::byte** shifted) {
  const int64_t step = line.dilation;
  for (int64_t phase = 0; phase < std::min(step, line.count); ++phase) {
    const int64_t start = ((line.first + phase) % step + step) % step;
    for (int64_t i = 0; i < line.line_count; ++i)
      shifted[i] = line.lines[i] ? line.lines[i] + start * line.pixel_pitch * input_width : nullptr;
    DepthwiseLine part = line;
    part.lines = shifted;
    part.width = divide_up(line.width - start, step);
    part.pixel_pitch *= step;
    part.first = (line.first + phase - start) / step;
    part.dilation = 1;
    part.output = static_cast<std::byte*>(line.output) + phase * line.output_pitch * width;
    part.output_pitch *= step;
    part.count = divide_up(line.count - phase, step);
    for (int i = 0; i < part.epilogue.addend_count; ++i) {
      part.epilogue.addends[i].data += phase * part.epilogue.addends[i].pitch;
      part.epilogue.addends[i].pitch *= step;
    }
    convolve(part);
  }
}

}  // namespace

std::function<void(const ScratchMemory&)> plan_depthwise(const Geometry& geometry, const GemmTypes& types,
                                                         const Panels& weights, int group,
                                                         const Epilogue& epilogue, ThreadPool& pool,
                                                         ScratchLayout& layout) {
  const DepthwiseLoops& table = loops<DepthwiseLoops>(types.isa);
  const int input_width = size_of(types.operand);
  const auto convolve =
      input_width == 1 ? table.convolve_bytes : table.convolve[is_integer(types.sum)][types.width == 8];
  const SlidingAxis& axis = geometry.last();
  const int64_t channels = geometry.groups * geometry.filters, line_count = geometry.outer_taps();
  const bool by_phase = axis.stride == 1 && axis.dilation > 1 &&
                        std::min(axis.positions, axis.extent) >= kFewestPixels * axis.dilation;
  const int64_t multiple = kPixelMultiple * (by_phase ? axis.dilation : 1);
  const int64_t most = divide_up(kPieceBytes, channels * types.width);
  const int64_t piece = std::min(
      axis.positions, round_up(divide_up(axis.positions, divide_up(axis.positions, most)), multiple));
  const int64_t pieces = divide_up(axis.positions, piece);
  const int64_t tasks = geometry.output_lines() * pieces, threads = std::min<int64_t>(tasks, pool.threads());
  const auto lists = layout.add<const std::byte*>(2 * line_count, threads);
  const auto buffers = layout.add(epilogue.is_direct() ? 0 : piece * channels * types.width, threads);
  const int64_t grain = divide_up(kDepthwiseGrain, piece * channels * line_count * axis.taps * group);

  return [=, &geometry, &types, &weights, &epilogue, &pool](const ScratchMemory& scratch) {
    pool.split(tasks, grain, [&](int64_t begin, int64_t end, int thread) {
      const std::byte** const lines = lists.in(scratch, thread);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t line = task / pieces, first = task % pieces * piece;
        const int64_t count = std::min(piece, axis.positions - first), row = line * axis.positions + first;
        const Epilogue::Sums sums = epilogue.sums_at(row, 0, buffers.in(scratch, thread), channels);
        geometry.find_lines(line, input_width, lines);
        const DepthwiseLine work{.lines = lines,
                                 .line_count = line_count,
                                 .width = axis.extent,
                                 .padding = geometry.padding,
                                 .pixel_pitch = axis.pitch,
                                 .first = first * axis.stride - axis.pad,
                                 .stride = axis.stride,
                                 .dilation = axis.dilation,
                                 .taps = axis.taps,
                                 .weights = weights.data,
                                 .weight_pitch = weights.width,
                                 .output = sums.data,
                                 .output_pitch = sums.pitch / types.width,
                                 .count = count,
                                 .channels = channels,
                                 .group = group,
                                 .epilogue = epilogue.tile_epilogue(row, 0)};
        if (by_phase) {
          convolve_by_phase(convolve, work, input_width, types.width, lines + line_count);
        } else {
          convolve(work);
        }
        epilogue.store(sums, row, count, 0, channels);
      }
    });
  };
}

}  // namespace sardonyx::cpu
