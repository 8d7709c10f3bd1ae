#include "targets/cpu/gemm/isa/requantize.h"

#include "targets/cpu/elementwise/isa/quantize.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;
// Rows that share their columns' parameters, and whose codes fill a vector together.
constexpr int kRows = 4;

template <bool kAdds, int kVectors>
SARDONYX_VECTOR_INLINE void store_tile(const RequantizedBlock& block, int64_t row, int64_t column) {
  const auto column_of = [&](int i) { return column + i % kVectors * kWidth; };
  const auto offset_of = [&](int i, int64_t pitch) { return (row + i / kVectors) * pitch + column_of(i); };
  Floats x[kRows * kVectors] = {};
  each(x, [&](Floats, int i) {
    return from_bits(load(block.sums + offset_of(i, block.sum_pitch)) + load(block.offsets + column_of(i)));
  });
  if (block.row_sums) {
    each(x, [&](Floats v, int i) {
      const uint32_t row_sum = block.row_sums[(row + i / kVectors) * block.row_sum_pitch];
      return from_bits(bits_of(v) - row_sum * load(block.zero_points + column_of(i)));
    });
  }
  each(x, [](Floats v, int) { return convert_lanes<float>(bit_cast<Ints>(v)); });
  each(x, [&](Floats v, int i) { return v * load(block.scales + column_of(i)); });
  each(x, [&](Floats v, int i) { return v + load(block.biases + column_of(i)); });
  divide(x, block.first);
  if constexpr (kAdds) {
    round_to_codes(x, block.first);
    each(x, [&](Floats v, int) { return v - kRounder; });
    each(x, [&](Floats v, int i) {
      const Ints codes = load_extended(block.residual + offset_of(i, block.residual_pitch));
      return v * block.own_scale +
             (convert_lanes<float>(codes ^ block.residual_sign) - block.of_residual.zero_point) *
                 block.of_residual.scale;
    });
    divide(x, block.second);
  }
  store_codes<kVectors>(x, kAdds ? block.second : block.first,
                        block.output + offset_of(0, block.output_pitch), block.output_pitch);
}

// For a block of whole tiles. It is a copy, since bytes that are stored could alias any field.
template <bool kAdds>
[[gnu::noinline, gnu::flatten]] void store_tiles(const RequantizedBlock block) {
  for (int64_t row = 0; row < block.rows; row += kRows) {
    int64_t column = 0;
    for (; column + kWidth < block.columns; column += 2 * kWidth) store_tile<kAdds, 2>(block, row, column);
    if (column < block.columns) store_tile<kAdds, 1>(block, row, column);
  }
}

void store_whole(const RequantizedBlock& block) {
  (block.residual ? store_tiles<true> : store_tiles<false>)(block);
}

RequantizedBlock part_of(RequantizedBlock block, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  block.sums += row * block.sum_pitch + column;
  if (block.row_sums) block.row_sums += row * block.row_sum_pitch;
  block.offsets += column;
  block.zero_points += column;
  block.scales += column;
  block.biases += column;
  if (block.residual) block.residual += row * block.residual_pitch + column;
  block.output += row * block.output_pitch + column;
  block.rows = rows;
  block.columns = columns;
  return block;
}

// Fewer columns than a vector go through buffers, so that nothing beyond them is touched.
void store_narrow(const RequantizedBlock& block) {
  uint32_t sums[kRows][kWidth], row_sums[kRows];
  constexpr int kSpareRows = kVectorBytes / kWidth - 1;  // so that the last row can be a whole vector too
  uint8_t residual[kRows + kSpareRows][kWidth], codes[kRows + kSpareRows][kWidth];
  RequantizedBlock tile = block;
  tile.sums = sums[0];
  tile.row_sums = block.row_sums ? row_sums : nullptr;
  tile.row_sum_pitch = 1;
  tile.residual = block.residual ? residual[0] : nullptr;
  tile.output = codes[0];
  tile.sum_pitch = tile.residual_pitch = tile.output_pitch = kWidth;
  tile.rows = kRows;
  for (int64_t row = 0; row < block.rows; row += kRows) {
    const auto source = [&](int r) { return min(row + r, block.rows - 1); };
    for (int r = 0; r < kRows; ++r) {
      store(sums[r], load_first(block.sums + source(r) * block.sum_pitch, block.columns));
      if (block.row_sums) row_sums[r] = block.row_sums[source(r) * block.row_sum_pitch];
      if (block.residual)
        store(residual[r], load_first(block.residual + source(r) * block.residual_pitch, block.columns));
    }
    store_whole(tile);
    for (int r = 0; r < kRows; ++r)
      __builtin_memcpy(block.output + source(r) * block.output_pitch, codes[r], block.columns);
  }
}

// The last tile of each direction steps back to stay whole, and a lone row stands for all of its tile's.
void store_block(const RequantizedBlock& block) {
  if (block.columns < kWidth) return store_narrow(block);
  if (block.rows % kRows == 0 && block.columns % kWidth == 0) return store_whole(block);
  const auto store_rows = [&](int64_t row, int64_t rows) {
    const int64_t whole = block.columns / kWidth * kWidth;
    RequantizedBlock part = part_of(block, row, rows, 0, block.columns);
    if (rows == 1) part.sum_pitch = part.row_sum_pitch = part.residual_pitch = part.output_pitch = 0;
    store_whole(part_of(part, 0, rows, 0, whole));
    if (whole < block.columns) store_whole(part_of(part, 0, rows, block.columns - kWidth, kWidth));
  };
  const int64_t whole = block.rows / kRows * kRows;
  if (whole == 0) {
    for (int64_t row = 0; row < block.rows; ++row) store_rows(row, 1);
    return;
  }
  store_rows(0, whole);
  if (whole < block.rows) store_rows(block.rows - kRows, kRows);
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(RequantizeLoops, {store_block})
