#include "targets/cpu/gemm/isa/requantize.h"

#include "targets/cpu/elementwise/isa/math.h"
#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;
// Rows that share their columns' parameters, and whose codes fill a vector together.
constexpr int kRows = 4;
using Codes = Vector<uint8_t, kWidth>;

// One correction of the product with a rounded reciprocal gives the rounded quotient, short of underflow
// (Brisebarre, Muller and Raina, 2004).
SARDONYX_VECTOR_INLINE Floats quotient(Floats x, const Quantizer& how) {
  if constexpr (!kHasFma) return x / how.divisor;
  const Floats guess = x * how.reciprocal;
  return fma(fma(guess, splat(-how.divisor), x), splat(how.reciprocal), guess);
}

// In the low bits of a float.
SARDONYX_VECTOR_INLINE Floats whole_quotient(Floats x, const Quantizer& how) {
  const Floats least = splat(static_cast<float>(how.least)), most = splat(static_cast<float>(how.most));
  return min(max(quotient(x, how), least), most) + kRounder;
}

SARDONYX_VECTOR_INLINE void store_codes(const Floats (&x)[kRows], const Quantizer& how, uint8_t* to,
                                        int64_t pitch) {
#if defined(SARDONYX_BUILD_AVX2)
  // Counted from the least, the codes are clamped by the packing's saturation and one minimum.
  const auto pair = [&](int r) __attribute__((always_inline)) {
    return _mm256_subs_epi16(_mm256_packs_epi32(_mm256_cvtps_epi32(quotient(x[r], how)),
                                                _mm256_cvtps_epi32(quotient(x[r + 1], how))),
                             _mm256_set1_epi16(static_cast<int16_t>(how.least)));
  };
  const auto bytes = min(bit_cast<Vector<uint8_t>>(_mm256_packus_epi16(pair(0), pair(2))),
                         splat(static_cast<uint8_t>(how.most - how.least))) +
                     static_cast<uint8_t>(how.least + how.zero_point);
  const auto quads = bit_cast<UInts>(bytes);
  const auto rows = bit_cast<Doubles>(__builtin_shufflevector(quads, quads, 0, 4, 1, 5, 2, 6, 3, 7));
  SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) store(to + r * pitch, rows[r]);
#else
  SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) store(
      to + r * pitch, Codes(convert_lanes<uint8_t>(bits_of(whole_quotient(x[r], how))) + how.zero_point));
#endif
}

// For a block of whole tiles. It is a copy, since bytes that are stored could alias any field.
template <bool kTwice, bool kAdds>
[[gnu::noinline]] void store_tiles(const RequantizedBlock block) {
  for (int64_t row = 0; row < block.rows; row += kRows) {
    for (int64_t i = 0; i < block.columns; i += kWidth) {
      const UInts offsets = load(block.offsets + i);
      const Floats scales = load(block.scales + i), biases = load(block.biases + i);
      Floats x[kRows];
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
        const UInts sums = load(block.sums + (row + r) * block.sum_pitch + i) + offsets;
        x[r] = convert_lanes<float>(bit_cast<Ints>(sums)) * scales + biases;
        if constexpr (kTwice) x[r] = (whole_quotient(x[r], block.first) - kRounder) * block.own_scale;
        if constexpr (kAdds) {
          const Ints codes = load_extended(block.residual + (row + r) * block.residual_pitch + i);
          x[r] += (convert_lanes<float>(codes ^ block.residual_sign) - block.residual_zero_point) *
                  block.residual_scale;
        }
      }
      store_codes(x, kTwice ? block.second : block.first, block.output + row * block.output_pitch + i,
                  block.output_pitch);
    }
  }
}

void store_whole(const RequantizedBlock& block) {
  if (block.residual) return store_tiles<true, true>(block);
  (block.quantizes_twice ? store_tiles<true, false> : store_tiles<false, false>)(block);
}

RequantizedBlock part_of(RequantizedBlock block, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  block.sums += row * block.sum_pitch + column;
  block.offsets += column;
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
  uint32_t sums[kRows][kWidth];
  uint8_t residual[kRows + 3][kWidth], codes[kRows + 3][kWidth];  // each row can be used as a whole vector
  RequantizedBlock tile = block;
  tile.sums = sums[0];
  tile.residual = block.residual ? residual[0] : nullptr;
  tile.output = codes[0];
  tile.sum_pitch = tile.residual_pitch = tile.output_pitch = kWidth;
  tile.rows = kRows;
  for (int64_t row = 0; row < block.rows; row += kRows) {
    const auto source = [&](int r) { return min(row + r, block.rows - 1); };
    for (int r = 0; r < kRows; ++r) {
      store(sums[r], load_first(block.sums + source(r) * block.sum_pitch, block.columns));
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
  const auto store_rows = [&](int64_t row, int64_t rows) {
    const int64_t whole = block.columns / kWidth * kWidth;
    RequantizedBlock part = part_of(block, row, rows, 0, block.columns);
    if (rows == 1) part.sum_pitch = part.residual_pitch = part.output_pitch = 0;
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
