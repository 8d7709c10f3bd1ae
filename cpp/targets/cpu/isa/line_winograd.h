// Winograd's F(m, 9 - m) along one axis, in float32. Every m has the same eight points: 0, 1, -1, 1/2, -1/2,
// 2, -2 and infinity. Pitches are in elements.
#pragma once

#include "targets/cpu/isa/product.h"

namespace sardonyx::cpu {

constexpr int kLinePoints = 8;
// Higher powers of the points would cost accuracy.
constexpr int kMostLineOutputs = 6;

struct LineInput {
  const float* pixels[kLinePoints];
  int64_t channels;
  float* points;  // written in whole vectors
  int64_t point_pitch;
};

struct LineOutput {
  const float* sums;  // read in whole vectors
  int64_t point_pitch;
  int64_t columns;
  int outputs;  // m
  int pixels;   // the first so many of them exist
  float* output;
  int64_t pixel_pitch;
  Finish finish;  // counts outputs as its rows
};

struct LineWinogradLoops {
  void (*transform_input)(const LineInput&);
  bool (*transform_output)(const LineOutput&);  // false if a sum was not finite
};

}  // namespace sardonyx::cpu
