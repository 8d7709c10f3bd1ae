// The transforms of Winograd's F(m x m, 3 x 3), whose tiles have (m + 2)^2 points. A channel is a float32, or
// a pair of int16; pitches count those. Rows of points come in pairs that share their loads: the first and
// the last, and then the others in order.
#pragma once

#include "targets/cpu/conv/isa/winograd_guard.h"
#include "targets/cpu/gemm/microkernel.h"

namespace sardonyx::cpu {

constexpr int kMaxWinogradSide = 6;

// An integer F(m) is exact if its results leave so many bits of an int32 unused.
static constexpr int spare_bits(int m) { return m == 2 ? 2 : 6; }

// Channels go in chunks: those of chunk i, for point p, start at points + i * chunk_pitch + p * point_pitch.
struct SquareInput {
  const float* pixels[kMaxWinogradSide * kMaxWinogradSide];  // row-major, m + 2 to a row
  int64_t channels;
  float* points;  // written in whole vectors
  int64_t chunk;
  int64_t chunk_pitch;
  int64_t point_pitch;
  // A core is 2 x 2 pixels, which start at one of these rows and one of these columns.
  int core_rows[2];
  int core_columns[2];
  TileCheck check;
};

// One chunk of one panel.
struct SquareWeights {
  const std::byte* taps;  // [tap][channel][column], as packed for the direct algorithm
  int64_t tap_bytes;
  int64_t vectors;  // in each tap
  int pair;         // of rows of points
  float* points;
  int64_t point_pitch;
};

// One tile of one panel, cut down to `rows` x `pixels` at the image's edges.
struct SquareOutput {
  const float* sums;
  int64_t point_pitch;
  int64_t columns;
  int rows;
  int pixels;
  float* output;
  int64_t row_pitch;
  int64_t pixel_pitch;
  const TileEpilogue* epilogue;  // counts pixels as its rows
  int64_t first_pixel;
  int64_t pixels_per_row;
};

struct SquareLoops {
  bool (*transform_input)(const SquareInput&);  // false if the tile fails its check
  // Plain; bfloat16 or int8; float16. Null where no microkernel reads those.
  void (*transform_weights[3])(const SquareWeights&);
  void (*transform_output)(const SquareOutput&);
};

struct SquareWinogradLoops {
  SquareLoops forms[2][2];  // [is of integers][is F(4)]
};

}  // namespace sardonyx::cpu
