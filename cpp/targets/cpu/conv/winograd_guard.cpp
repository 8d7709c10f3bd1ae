#include "targets/cpu/conv/winograd_guard.h"

#include <cmath>

namespace sardonyx::cpu {
namespace {

// A tap whose weights are weaker than this share of the mean narrows the margin in proportion.
constexpr float kWeakTap = 0.3f;
// So do fewer channels than this, of which a single weak one may be all that a window meets.
constexpr float kFewGuardedChannels = 12;
// After a ReLU, the inputs seldom have enough beyond this share of holes.
constexpr double kMostHoles = 0.25;
// With inputs whose squares are finite, sums of weights up to this cannot overflow in the transforms.
constexpr float kLargestFilter = 0x1p48f;
// Below these, a reciprocal or a square would leave float32's range. What is smaller counts as holes.
constexpr float kSmallestFilter = 0x1p-120f, kSmallestScale = 0x1p-60f;
// The transforms' own roundings, counted as so many more steps of the product.
constexpr double kTransformSteps = 16;
constexpr double kFewestTerms = 1024;

}  // namespace

WinogradGuard::WinogradGuard(const Panels& weights, const GemmTypes& types, ThreadPool& pool)
    : taps_(weights.panel_bytes / weights.segment_bytes),
      channels_(weights.segment_bytes / weights.step_bytes),
      filters_(weights.count * weights.width) {
  const auto& measure = loops<WinogradGuardLoops>(types.isa);
  const BlockConverter widen(types.packed, DType::Float32, types.isa);
  const int64_t width = weights.width;
  const auto for_each_tap = [&](int64_t panel, const auto& visit) {
    std::vector<float> widened(widen.converts() ? channels_ * width : 0);
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const std::byte* packed = weights.at(0, panel) + tap * weights.segment_bytes;
      if (widen.converts())
        widen(packed, {width, 1}, reinterpret_cast<std::byte*>(widened.data()), {width, 1}, channels_, width);
      visit(tap, TapWeights{widen.converts() ? widened.data() : reinterpret_cast<const float*>(packed),
                            channels_, width});
    }
  };

  // A filter of zeros has no factor, and is exact anyway.
  std::vector<float> sizes(filters_), fractions(filters_), filter_factors(filters_);
  std::vector<float> channel_sizes(filters_ / types.loop->lanes * channels_);
  pool.run(weights.count, [&](int64_t panel, int) {
    const int64_t first = panel * width;
    for_each_tap(panel, [&](int64_t, const TapWeights& tap) {
      measure.measure_filters(tap, &sizes[first], &fractions[first]);
    });
    for (int64_t i = first; i < first + width; ++i) {
      if (sizes[i] > 0) filter_factors[i] = 1 / std::max(sizes[i] / (taps_ * channels_), kSmallestFilter);
    }
    for_each_tap(panel, [&](int64_t, const TapWeights& tap) {
      measure.measure_channels(tap, &filter_factors[first],
                               &channel_sizes[first / types.loop->lanes * channels_]);
    });
  });
  int64_t live_filters = 0;
  for (int64_t i = 0; i < filters_; ++i) {
    if (sizes[i] == 0) continue;
    if (fractions[i] == 0 || !(sizes[i] < kLargestFilter)) return;
    ++live_filters;
  }

  scales_.resize(round_up(channels_, types.loop->lanes));
  std::vector<float> channel_factors(channels_);
  for (int64_t channel = 0; channel < channels_; ++channel) {
    float size = 0;
    for (size_t i = channel; i < channel_sizes.size(); i += channels_) size += channel_sizes[i];
    if (size == 0) continue;
    scales_[channel] = std::max(size / (taps_ * live_filters), kSmallestScale);
    channel_factors[channel] = 1 / scales_[channel];
    ++live_channels_;
  }

  holes_.resize(taps_ * filters_);
  std::vector<float> strengths(taps_ * filters_);
  pool.run(weights.count, [&](int64_t panel, int) {
    const int64_t first = panel * width;
    for_each_tap(panel, [&](int64_t index, const TapWeights& tap) {
      const int64_t at = index * filters_ + first;
      measure.measure_holes(tap, &filter_factors[first], channel_factors.data(), &holes_[at], &strengths[at]);
    });
  });
  weakness_ = std::max(weakness_, std::sqrt(kFewGuardedChannels / static_cast<float>(channels_)));
  for (int64_t i = 0; i < taps_ * filters_; ++i) {
    // One more channel is assumed, since a few weights can all be small by chance.
    const float strength = (strengths[i] + 1) / static_cast<float>(live_channels_ + 1);
    if (sizes[i % filters_] == 0) holes_[i] = 0;
    if (sizes[i % filters_] != 0) weakness_ = std::max(weakness_, kWeakTap / strength);
  }
}

std::optional<TileCheck> WinogradGuard::check_for(std::span<const CoreTaps> cores, int64_t depth,
                                                  double gain) const {
  if (holes_.empty()) return {};
  double most_holes = 0;
  for (const CoreTaps& core : cores) {
    for (int64_t filter = 0; filter < filters_; ++filter) {
      double holes = 0;
      for (const int64_t tap : core) holes += holes_[tap * filters_ + filter];
      if (holes >= kMostHoles * static_cast<double>(std::ssize(core) * live_channels_)) return {};
      most_holes = std::max(most_holes, holes);
    }
  }
  const double allowed = std::max(static_cast<double>(taps_ * channels_), kFewestTerms);
  return TileCheck{scales_.data(), static_cast<float>(std::sqrt(most_holes)),
                   static_cast<float>(gain * weakness_ *
                                      std::sqrt(static_cast<double>(depth) + kTransformSteps) / allowed)};
}

}  // namespace sardonyx::cpu
