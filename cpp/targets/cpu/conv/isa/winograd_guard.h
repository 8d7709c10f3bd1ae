// What Winograd's accuracy check measures in weights and in tiles; conv/winograd_guard.h has the reasoning.
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

// A tile passes if, for each of its cores, L1(core) - holes * L2(core) >= margin * L2(tile). The norms are of
// the inputs times their channels' scales.
struct TileCheck {
  const float* scales;  // readable in whole vectors
  float holes;
  float margin;
};

// A weight is a hole to the extent that it is below this share of the mean. A trained filter's holes then
// come to about 1% of its weights, and 3% or more of a trained network's inputs carry their norm.
constexpr float kHoleSize = 1.0f / 64;

// One tap of one panel, as float32: [channel][width]. Each array of filters has `width` elements.
struct TapWeights {
  const float* data;
  int64_t channels;
  int64_t width;
};

struct WinogradGuardLoops {
  // Adds each filter's sum of sizes, and its sum of distances from whole numbers.
  void (*measure_filters)(const TapWeights&, float* sizes, float* fractions);
  // Adds each channel's sum of sizes, with each filter's times its factor, to sizes[vector of
  // filters][channel]: so no sum depends on the panel's width.
  void (*measure_channels)(const TapWeights&, const float* filter_factors, float* sizes);
  // With v = size * both factors, and over the channels whose factor is not 0: writes each filter's sum of
  // max(0, 1 - v / kHoleSize)^2, and its sum of min(v, 1).
  void (*measure_holes)(const TapWeights&, const float* filter_factors, const float* channel_factors,
                        float* holes, float* strengths);
};

}  // namespace sardonyx::cpu
