// Winograd's F(m, 9 - m) along one axis, in float32. Every m has the same eight points: 0, 1, -1, 1/2, -1/2,
// 2, -2 and infinity. Pitches are in elements.
#pragma once

#include "targets/cpu/conv/isa/winograd_guard.h"
#include "targets/cpu/gemm/microkernel.h"

namespace sardonyx::cpu {

constexpr int kLinePoints = 8;
// Higher powers of the points would cost accuracy.
constexpr int kMostLineOutputs = 6;

// One tile. Each of its lines has the same pieces, whose channels follow one another at each point.
struct LineInput {
  const float* const* lines;  // null in the padding
  int64_t line_count;
  int64_t extent;  // of a line
  int64_t pixel_pitch;
  const float* zeros;  // as long as a pixel
  // Pixel i of piece p is origin + (first_taps[p] + i * stride) * dilation.
  int64_t origin;
  const int64_t* first_taps;
  int64_t pieces;
  int64_t stride;
  int64_t dilation;
  int64_t channels;
  float* points;  // written in whole vectors
  int64_t point_pitch;
  // A core is two pixels, from one of these, of each of the first so many pieces.
  int cores[kMostLineOutputs / 2];
  int64_t core_pieces;
  TileCheck check;
};

struct LineOutput {
  const float* sums;  // read in whole vectors
  int64_t point_pitch;
  int64_t columns;
  int outputs;  // m
  int pixels;   // the first so many of them exist
  float* output;
  int64_t pixel_pitch;
  TileEpilogue epilogue;  // counts outputs as its rows
};

struct LineWinogradLoops {
  bool (*transform_input)(const LineInput&);  // false if the tile fails its check
  void (*transform_output)(const LineOutput&);
};

}  // namespace sardonyx::cpu
