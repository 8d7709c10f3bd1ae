// Float32 products in which the adders do a quarter of the multipliers' work: see matmul/paired.h.
#pragma once

#include "targets/cpu/isa/product.h"

namespace sardonyx::cpu {

// A tile is 4 rows by 16 columns, and takes 8 steps of depth at a time. In such a chunk, steps 0 and 1 are a
// pair, and so are 4 and 5.
constexpr int64_t kPairedRows = 4;
constexpr int64_t kPairedColumns = 16;
constexpr int64_t kPairedChunk = 8;

// A result is (sum of scaled factors - surpluses) * units, with one of each for its row and for its column.
// A surplus adds up the pairs' own products, negated in odd chunks. A unit is a power of two, or 0 for zeros.

// Rows of A, scaled, as [piece of depth][tile][chunk][row][step]. The last row fills its tile.
struct ScaledRows {
  float* data;
  float* surpluses;
  float* units;
  int64_t piece_depth;  // an even count of chunks; the last piece may not be full
  int64_t piece_pitch;
};

// One piece of one panel of B.
struct PairedPiece {
  const void* weights;
  const float* depth_scales;
  const float* column_scales;
  int64_t depth;
  float* scaled;  // room for the piece

  const float* a;
  int64_t a_pitch;
  int64_t rows;
  float* sums;  // dense, with room for whole tiles
  bool is_first;
  const float* row_surpluses;
  const float* column_surpluses;
  const std::byte* upcoming;  // the next piece, which is brought into the cache
  int64_t upcoming_bytes;
};

// Where the sums go after the last piece.
struct PairedEnding {
  const float* row_units;
  const float* column_units;
  float* c;
  int64_t c_pitch;
  int64_t columns;
  Finish finish;
  Footprint footprint;
};

// Pitches are in elements. All are null but on AVX2.
struct PairedLoops {
  // Takes A from `source`, times each step's unit. False if a row is not finite, or of an extreme size.
  bool (*scale_rows)(const Product& source, const float* depth_units, const ScaledRows& to);
  // By the weights' dtype. The ending is null before the last piece.
  using Multiply = void (*)(const PairedPiece&, const PairedEnding*);
  Multiply float32, bfloat16, float16;
};

}  // namespace sardonyx::cpu
