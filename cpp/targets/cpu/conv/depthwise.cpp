#include "targets/cpu/conv/depthwise.h"

#include <cstring>

#include "core/error.h"

namespace sardonyx::cpu {
namespace {

// A task's sums stay in L1 or close to it.
constexpr int64_t kTaskSumBytes = 16 << 10;
// Short lines go so many pixels at a time, which then share their weights from L1.
constexpr int64_t kBandPixels = 36;
// Whole tiles, groups and cache lines.
constexpr int64_t kChannelMultiple = 64;
constexpr int64_t kDepthwiseGrain = 32 << 10;

// Cuts a count into parts of about `most`, as even as their multiple allows.
int64_t part_of(int64_t count, int64_t most, int64_t multiple) {
  return std::min(count, round_up(divide_up(count, divide_up(count, most)), multiple));
}

}  // namespace

int64_t Depthwise::fold_of(const Geometry& geometry, const GemmTypes& types) {
  const SlidingAxis& axis = geometry.last();
  const int64_t lanes = types.loop->lanes;
  const bool folds = geometry.channels == 1 && geometry.groups * geometry.filters < lanes &&
                     axis.stride == 1 && axis.positions >= lanes &&
                     (axis.taps - 1) * (axis.dilation - 1) <= axis.extent;
  return folds ? 2 * lanes : 1;
}

Depthwise::Depthwise(const Geometry& geometry, const GemmTypes& types, const Panels& weights,
                     const DepthwiseCall& shared, int64_t fold, const Epilogue& epilogue, ThreadPool& pool,
                     ScratchLayout& layout)
    : geometry_(geometry),
      types_(types),
      weights_(weights),
      epilogue_(epilogue),
      pool_(pool),
      call_(shared),
      fold_(fold) {
  ensure(fold == 1 || !epilogue.is_direct(), "folded sums must go through the epilogue's store");
  const DepthwiseLoops& table = loops<DepthwiseLoops>(types.isa);
  const int bytes = size_of(types.operand);
  convolve_ = bytes < types.width ? table.convolve_codes[bytes - 1]
                                  : table.convolve[is_integer(types.sum)][bytes == 8];
  const SlidingAxis& axis = geometry.last();
  const int64_t channels = geometry.groups * geometry.filters * fold,
                positions = divide_up(axis.positions, fold);
  const int64_t most_sums = kTaskSumBytes / types.width;
  const bool is_short = positions < kSlidingPixels;
  call_.line_count = geometry.outer_taps();
  call_.width = axis.extent;
  call_.pixel_pitch = axis.pitch;
  call_.stride = axis.stride * fold;
  call_.dilation = axis.dilation;
  call_.taps = axis.taps;
  call_.weight_pitch = fold > 1 ? channels : weights.width;
  call_.count = part_of(positions, divide_up(most_sums, channels), 2 * kSlidingPixels);
  call_.height = is_short ? part_of(geometry.output_lines(), kBandPixels / positions, 1) : 1;
  call_.channels =
      is_short && fold == 1 ? part_of(channels, most_sums / kBandPixels, kChannelMultiple) : channels;
  runs_ = divide_up(positions, call_.count);
  bands_ = divide_up(geometry.output_lines(), call_.height);
  tasks_ = runs_ * bands_ * divide_up(channels, call_.channels);
  const int64_t threads = std::min<int64_t>(tasks_, pool.threads());
  lines_ = layout.add<const std::byte*>(call_.height * call_.line_count, threads);
  sums_ = layout.add(epilogue.is_direct() ? 0 : call_.height * call_.count * call_.channels * types.width,
                     threads);
  if (fold > 1) folded_weights_ = layout.add(call_.line_count * call_.taps * channels * types.width);
}

// Each tap's weights again for each pixel of a fold. They are few, and may change from run to run.
const std::byte* Depthwise::fold_weights(std::byte* to) const {
  const int64_t pixel_bytes = call_.channels / fold_ * types_.width;
  for (int64_t i = 0; i < call_.line_count * call_.taps * fold_; ++i)
    std::memcpy(to + i * pixel_bytes, weights_.data + i / fold_ * weights_.step_bytes, pixel_bytes);
  return to;
}

void Depthwise::run(const ScratchMemory& scratch) const {
  const std::byte* const weights = fold_ > 1 ? fold_weights(folded_weights_.in(scratch)) : weights_.data;
  const int64_t cost =
      call_.height * call_.count * call_.channels * (call_.line_count * call_.taps * call_.group + 2);
  pool_.for_each(tasks_, divide_up(kDepthwiseGrain, cost), [&](int64_t task, int thread) {
    run_task(task, lines_.in(scratch, thread), weights, sums_.in(scratch, thread));
  });
}

void Depthwise::run_task(int64_t task, const std::byte** lines, const std::byte* weights,
                         std::byte* buffer) const {
  const SlidingAxis& axis = geometry_.last();
  const int64_t first = task % runs_ * call_.count * fold_, line = task / runs_ % bands_ * call_.height;
  const int64_t channel = task / runs_ / bands_ * call_.channels, row = line * axis.positions + first;
  const int64_t pixels = std::min(call_.count * fold_, axis.positions - first);
  const int64_t channels = std::min(call_.channels, geometry_.groups * geometry_.filters - channel);
  DepthwiseCall call = call_;
  call.height = std::min(call.height, geometry_.output_lines() - line);
  call.count = divide_up(pixels, fold_);
  call.channels = channels * fold_;
  for (int64_t y = 0; y < call.height; ++y)
    geometry_.find_lines(line + y, size_of(types_.operand), lines + y * call.line_count);
  Epilogue::Sums sums = epilogue_.sums_at(row, channel, buffer, channels);
  call.lines = lines;
  call.input_channel = channel;
  call.first = first * axis.stride - axis.pad;
  call.weights = weights + channel * types_.width;
  call.output = sums.data;
  call.output_pitch = sums.pitch / types_.width * fold_;
  call.epilogue = epilogue_.tile_epilogue(row, channel);
  convolve_(call);
  if (pixels % fold_ == 0) return epilogue_.store(sums, row, call.height * pixels, channel, channels);
  // Each line ends in spare sums.
  for (int64_t y = 0; y < call.height; ++y, sums.data += call.count * fold_ * sums.pitch)
    epilogue_.store(sums, row + y * pixels, pixels, channel, channels);
}

}  // namespace sardonyx::cpu
