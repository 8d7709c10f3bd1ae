// How a product is cut into tasks for the threads and blocks for the caches. A pure function of sizes.
#pragma once

#include "targets/cpu/machine/topology.h"

namespace sardonyx::cpu {

// Batches lie one below the other in the output, and groups side by side. A group has its own matrix B and
// the next `depth` elements of each segment of A.
struct GemmShape {
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t groups = 1;
  int64_t columns = 0;  // of one group
  int64_t segments = 1;
  int64_t depth = 0;  // of one segment
};

// How the microkernel gets at B.
enum class Access : uint8_t {
  Packed,   // in panels, beforehand
  Widened,  // the same, but narrow: the first tile writes out a block as float32 for the others
  Copied,   // packed a block at a time
  InPlace,  // as a row-major matrix
  Dots,     // as dense columns
  Decoded,  // from codes, in registers, over the whole depth at once
};

// Up to so many rows, copying B costs more than reading it awkwardly.
constexpr int64_t kFewRows = 12;

struct GemmProblem {
  GemmShape shape;
  int kr;
  int64_t sum_bytes;  // which are also those of a step
  Access access;
  int64_t panel_width;
  int64_t b_bytes;          // that a matrix spans, where it is read in place
  int64_t scratch_per_row;  // of A
  bool stores_directly;     // whether finished tiles are the result, or wait for the rest of the epilogue
};

// A task is `mc` rows by `nc` panels. It takes `inner_rows` by `inner_panels` of those at a time through the
// whole depth, in blocks of `kc` steps or `kc_segments` segments, and then through the epilogue.
struct Blocking {
  Blocking(const GemmProblem& problem, const Caches& caches, int threads);

  int64_t steps;             // in a segment
  int64_t panels;            // in a group
  bool is_small;             // a B that is read in place stays in L1
  bool is_resident = false;  // all of B stays in the cache, so that a few rows at a time can cross it
  int64_t mc = 0, nc = 0, kc = 0, kc_segments = 0;
  int64_t inner_rows = 0, inner_panels = 0;
  int64_t row_blocks = 0, column_blocks = 0;
  int64_t blocks = 0;
  int64_t blocks_per_task = 0;

  int64_t tasks() const { return (blocks + blocks_per_task - 1) / blocks_per_task; }

 private:
  void share_out(const GemmProblem& problem, const Caches& caches, int threads);
  void fit_caches(const GemmProblem& problem, const Caches& caches);
};

constexpr bool stays_in_l1(int64_t bytes, const Caches& caches) { return bytes <= caches.l1 * 3 / 4; }

}  // namespace sardonyx::cpu
