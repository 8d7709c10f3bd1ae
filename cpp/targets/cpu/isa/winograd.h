// Winograd's F(m x m, 3 x 3) in float32. A tile of m x m outputs comes from (m + 2)^2 "points", and each
// point is a matrix product of its own over the channels. Pitches are in elements.
#pragma once

#include "targets/cpu/isa/product.h"
#include "targets/cpu/isa/winograd_guard.h"

namespace sardonyx::cpu {

constexpr int kMaxWinogradSide = 6;

// Channels go in chunks: those of chunk i, for point p, start at points + i * chunk_pitch + p * point_pitch.
struct WinogradInput {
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
struct WinogradWeights {
  const std::byte* taps;  // [tap][channel][column], as packed for the direct algorithm
  int64_t tap_bytes;
  int64_t vectors;  // in each tap
  // Rows `row` and side - 1 - row if that is 0, and otherwise `row` and row + 1, share their loads.
  int row;
  float* first_row;
  float* second_row;
  int64_t point_pitch;
};

// sums[point][tile][column] += inputs[point][tile][channel] * weights[point][channel][column]
struct WinogradProduct {
  const float* inputs;
  int64_t input_point_pitch;
  int64_t input_tile_pitch;
  const float* weights;
  int64_t weight_point_pitch;
  float* sums;
  int64_t sum_point_pitch;
  int64_t width;  // the pitch of the weights' channels and the sums' tiles
  int64_t points;
  int64_t tiles;
  int64_t channels;
  int vectors;
  bool accumulates;
  // For each point, where memory that is wanted soon begins.
  const std::byte* const* upcoming;
  int64_t upcoming_bytes;
};

// One tile of one panel, cut down to `rows` x `pixels` at the image's edges.
struct WinogradOutput {
  const float* sums;
  int64_t point_pitch;
  int64_t columns;
  int rows;
  int pixels;
  float* output;
  int64_t row_pitch;
  int64_t pixel_pitch;
  const Finish* finish;  // counts pixels as its rows
  int64_t first_pixel;
  int64_t pixels_per_row;
};

struct WinogradForm {
  bool (*transform_input)(const WinogradInput&);         // false if the tile fails its check
  void (*transform_weights[3])(const WinogradWeights&);  // float32, bfloat16, float16; null as in ProductLoop
  void (*transform_output)(const WinogradOutput&);
};

struct WinogradLoops {
  WinogradForm two;
  WinogradForm four;
  void (*multiply)(const WinogradProduct&);
};

}  // namespace sardonyx::cpu
