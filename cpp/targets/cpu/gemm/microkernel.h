// What a microkernel is asked to do: a product that it cuts into register tiles.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sardonyx::cpu {

// Every tile's height divides this, so blocks of rows should be multiples of it.
constexpr int64_t kRowMultiple = 12;

// What is done to float32 sums while they are in registers: add each addend, then clamp.
struct TileEpilogue {
  struct Addend {
    const float* data;  // at the first row and column
    int64_t pitch;      // in elements; 0 for a bias
  };
  static constexpr int kMaxAddends = 2;

  Addend addends[kMaxAddends];
  int addend_count = 0;
  bool clamps = false;
  float low = -__builtin_inff();
  float high = __builtin_inff();
};

// Arrays that the sums will meet, such as the output and a residual. Their rows lie far apart, where the
// hardware does not look ahead, so each tile begins by fetching its part of them.
struct Footprint {
  struct Array {
    const std::byte* data;  // at the first row and column
    int64_t pitch;          // in bytes
    int64_t width;          // of an element
  };
  static constexpr int kMaxArrays = 4;

  Array arrays[kMaxArrays];
  int count = 0;
};

// C[rows, columns] = A[rows, segments * depth] * B. Pitches are in bytes, and no extent but depth is zero.
// Depth counts steps of `kr` elements, and a step of A is as wide as a sum. Integers wrap, whatever their
// sign.
struct GemmCall {
  // Row i of A is dense, and starts at a + i * a_pitch. With a table, a row comes in segments instead, and
  // segment s starts at table[s * table_pitch + i] + table_offset: so a convolution needs no copy.
  const void* a = nullptr;
  int64_t a_pitch = 0;
  const std::byte* const* table = nullptr;
  int64_t table_pitch = 0;
  int64_t table_offset = 0;
  // If set, a tile skips a segment whose entries are all this one: it holds zeros, and B is finite.
  const std::byte* skipped = nullptr;

  // B is a row of panels, each `panel_vectors` vectors wide; a row-major matrix is that too. Its rows are
  // read in whole vectors, so up to lanes - 1 elements past the last column must be readable.
  const void* b = nullptr;
  int64_t b_pitch = 0;
  int64_t panel_pitch = 0;
  int panel_vectors = 0;
  // For one panel of a narrow B and at least kRowMultiple rows: room for its float32 form, which the first
  // tile writes as it goes and the others read.
  void* widened = nullptr;

  void* c = nullptr;
  int64_t c_pitch = 0;

  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  int64_t segments = 1;
  bool accumulates = false;  // starts from what C holds, which gives the bits of one longer product
  TileEpilogue epilogue;

  // Memory that is brought into the cache during the first panel; panel_pitch further on for each next one.
  const void* upcoming = nullptr;
  int64_t upcoming_bytes = 0;
  Footprint footprint;

  // Products that are too short to pay for a call each. They have whole vectors, and no table or epilogue.
  int64_t products = 1;
  int64_t a_step = 0, b_step = 0, c_step = 0;  // from one to the next
  const int64_t* upcoming_offsets = nullptr;   // of each
};

// Where a segment of a row of A begins. Static, so that each instruction set has its own.
static inline const void* start_of(const GemmCall& call, int64_t segment, int64_t row) {
  if (call.table) return call.table[segment * call.table_pitch + row] + call.table_offset;
  return static_cast<const char*>(call.a) + row * call.a_pitch;
}

// A microkernel's build for one instruction set.
struct MicrokernelLoops {
  void (*multiply)(const GemmCall&);  // null if it has none
  // The same, when B's columns are dense and panel_pitch apart. It does not accumulate. May be null.
  void (*dots)(const GemmCall&);
  int lanes;
  int max_panel_vectors;
};

// `Name` is a struct that is never defined: see SARDONYX_EXPORT_MICROKERNEL.
template <class Name>
struct LoopsOf : MicrokernelLoops {};

// Does nothing but independent float32 multiply-adds, and returns how many operations that was.
struct PeakLoops {
  int64_t (*saturate)(int64_t rounds);
};

}  // namespace sardonyx::cpu
