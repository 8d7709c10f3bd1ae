// Products of float32 rows with weights that are decoded in registers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sardonyx::cpu {

// Integers are kept unsigned, with the zero point moved to match. A level is a nibble that indexes a table.
enum class Code : uint8_t { Nibble, Byte, Float8, Level };
constexpr int kCodeCount = 4, kLevelCount = 16;

static constexpr int bits_of(Code code) { return code == Code::Nibble || code == Code::Level ? 4 : 8; }
static constexpr bool is_integer_code(Code code) { return code == Code::Nibble || code == Code::Byte; }

constexpr int kQuantizedPanelVectors = 2;
// A single row takes so many panels at once, because several streams from memory are quicker than one.
constexpr int kStreamedPanels = 4;
// Blocks are multiples of this: the nibbles in a word.
constexpr int64_t kBlockMultiple = 8;

// How a float8 in the top byte of a word becomes a float32.
struct Float8Decoding {
  int shift;      // puts its exponent's lowest bit where float32 has it
  uint32_t mask;  // of the sign, exponent and mantissa after that
  float factor;   // makes up for the difference in bias
  // Where the word's `special_mask` bits equal `special`, it is not finite, and `special_bits` are set.
  uint32_t special_mask;
  uint32_t special;
  uint32_t special_bits;
};

// A panel has a column in each lane, and is a run of blocks. A block is a row of scales, a row of float32
// zero points unless all are the same, and rows of 32-bit words. A word has the next codes of its column,
// lowest first.
struct QuantizedLayout {
  int64_t block;
  int64_t blocks;
  int64_t block_bytes;
  // Scales are float32, or bfloat16 where that loses nothing: the first vector's in the low halves of words,
  // and the second's in the high ones.
  bool has_narrow_scales;
  bool has_zero_points;
  float zero_point;  // if it has none
  Float8Decoding float8;
  float levels[kLevelCount];
};

// A staged row is in the form that a product reads: each block's elements, as float32 or int8, and then this.
struct BlockSummary {
  float negated_sum;
  float scale;  // of int8 elements
};

// Takes a row that is padded to whole blocks. False if it has a number so large, or not finite, that the
// product must not subtract the zero points afterwards.
using StageRow = bool (*)(const float* from, const QuantizedLayout&, std::byte* to);
// Writes the dense sums of `rows` staged rows, which lie `pitch` bytes apart, by `count` whole panels.
using MultiplyPanels = void (*)(const std::byte* panels, int64_t count, const QuantizedLayout&,
                                const std::byte* staged, int64_t pitch, int64_t rows, float* sums);

struct QuantizedProduct {
  StageRow stage;
  MultiplyPanels multiply;
};

struct QuantizedLoops {
  int64_t panel_width;
  QuantizedProduct by_code[kCodeCount];
  QuantizedProduct nibbles_by_int8;  // for blocks of 16, or of a multiple of 32
  // The same bits, with the feature of that name.
  QuantizedProduct nibbles_by_byte_dots, nibbles_by_signed_byte_dots;
  // Rows [first, first + count) of a panel as float32. Both are multiples of kBlockMultiple.
  void (*dequantize[kCodeCount])(const std::byte* panel, const QuantizedLayout&, int64_t first, int64_t count,
                                 float* to);
};

}  // namespace sardonyx::cpu
