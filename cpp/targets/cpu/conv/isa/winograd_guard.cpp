#include "targets/cpu/conv/isa/winograd_guard.h"

#include "targets/cpu/machine/shuffles.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

SARDONYX_VECTOR_INLINE Floats size_at(const TapWeights& tap, int64_t channel, int64_t filter) {
  return abs(load(tap.data + channel * tap.width + filter));
}

void measure_filters(const TapWeights& tap, float* sizes, float* fractions) {
  constexpr float kWhole = 0x1p23f;  // from here on every float is, and adding it rounds a smaller one
  for (int64_t filter = 0; filter < tap.width; filter += kWidth) {
    Floats total = load(sizes + filter), fraction = load(fractions + filter);
    for (int64_t channel = 0; channel < tap.channels; ++channel) {
      const Floats size = size_at(tap, channel, filter), small = min(size, splat(kWhole));
      total += size;
      fraction += abs(small + kWhole - kWhole - small);
    }
    store(sizes + filter, total);
    store(fractions + filter, fraction);
  }
}

void measure_channels(const TapWeights& tap, const float* filter_factors, float* sizes) {
  for (int64_t filter = 0; filter < tap.width; filter += kWidth, sizes += tap.channels) {
    for (int64_t channel = 0; channel < tap.channels; ++channel)
      sizes[channel] += sum_lanes(size_at(tap, channel, filter) * load(filter_factors + filter));
  }
}

void measure_holes(const TapWeights& tap, const float* filter_factors, const float* channel_factors,
                   float* holes, float* strengths) {
  for (int64_t filter = 0; filter < tap.width; filter += kWidth) {
    const Floats factors = load(filter_factors + filter);
    Floats total{}, strength{};
    for (int64_t channel = 0; channel < tap.channels; ++channel) {
      if (channel_factors[channel] == 0) continue;
      const Floats size = size_at(tap, channel, filter) * factors * channel_factors[channel];
      const Floats depth = max(1 - size * (1 / kHoleSize), Floats{});
      total = fma(depth, depth, total);
      strength += min(size, splat(1.0f));
    }
    store(holes + filter, total);
    store(strengths + filter, strength);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(WinogradGuardLoops, {measure_filters, measure_channels, measure_holes})
