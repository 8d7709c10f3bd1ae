// Cuts a nest of loops into two-dimensional tiles, and shares them among threads.
#pragma once

#include "targets/cpu/machine/thread_pool.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {

// Array 0 is the one that is written, and is densest along the last axis.
template <int kArrays>
class Tiling {
 public:
  using Axis = typename Nest<kArrays>::Axis;

  // The nest must not be empty. Tiles have about `capacity` elements.
  Tiling(const Nest<kArrays>& loops, int64_t capacity) : outer_(loops), columns(outer_.take_last()) {
    Nest<kArrays>& nest = outer_;
    // An array that is dense along another axis is read in squares, so that no cache line is wasted.
    int crossing = -1;
    for (int i = 1; i < kArrays && crossing < 0; ++i) {
      if (columns.strides[i] > 1 || columns.strides[i] < -1) crossing = nest.unit_axis(i);
    }
    int row_axis = crossing >= 0 ? crossing : nest.rank - 1;
    // Rows of whole cache lines lose nothing by lying far apart, so they give up a short axis sooner.
    const int64_t least = crossing < 0 && columns.extent >= kSquareSide ? 4 * kSmallTile : kSmallTile;
    if (row_axis >= 0 && nest.axes[row_axis].extent * columns.extent < least) {
      row_axis = nest.longest_axis();
    }
    rows = nest.take(row_axis);
    if (rows.extent * columns.extent <= capacity) {
      tile_rows_ = rows.extent;
      tile_columns_ = columns.extent;
      return;
    }
    const int64_t widest =
        crossing >= 0 ? std::max(std::min(kSquareSide, capacity), capacity / rows.extent) : capacity;
    tile_columns_ = std::min(columns.extent, rounded(widest));
    tile_rows_ = std::min(rows.extent, rounded(std::max<int64_t>(1, capacity / tile_columns_)));
    across_ = divide_up(columns.extent, tile_columns_);
    down_ = divide_up(rows.extent, tile_rows_);
  }

  // Calls body(offsets, rows, columns) on each tile. `grain` is in elements.
  template <class Body>
  void run(ThreadPool& pool, int64_t grain, const Body& body) const {
    const int64_t plane = across_ * down_;
    const int64_t tiles_per_grain = divide_up(grain * plane, rows.extent * columns.extent);
    pool.split(outer_.size() * plane, tiles_per_grain, [&](int64_t begin, int64_t end, int) {
      typename Nest<kArrays>::Cursor cursor(outer_, begin / plane);
      int64_t row = begin % plane / across_ * tile_rows_;
      int64_t column = begin % across_ * tile_columns_;
      for (int64_t tile = begin; tile < end; ++tile) {
        int64_t offsets[kArrays];
        for (int i = 0; i < kArrays; ++i) {
          offsets[i] = cursor[i] + row * rows.strides[i] + column * columns.strides[i];
        }
        body(offsets, std::min(tile_rows_, rows.extent - row),
             std::min(tile_columns_, columns.extent - column));
        if ((column += tile_columns_) < columns.extent) continue;
        column = 0;
        if ((row += tile_rows_) < rows.extent) continue;
        row = 0;
        cursor.advance();
      }
    });
  }

 private:
  // Below this, setting a tile up costs more than its work.
  static constexpr int64_t kSmallTile = 64;
  static constexpr int64_t kSquareSide = 32;

  // Down to whole vectors and cache lines, where that loses little.
  static int64_t rounded(int64_t count) { return count < 32 ? count : count / 16 * 16; }

  Nest<kArrays> outer_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  int64_t across_ = 1;
  int64_t down_ = 1;

 public:
  Axis columns;
  Axis rows;
};

}  // namespace sardonyx::cpu
