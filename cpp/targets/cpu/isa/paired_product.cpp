#include "targets/cpu/isa/paired_product.h"

#include "targets/cpu/isa/product_tile.h"

#ifdef SARDONYX_BUILD_AVX2

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kRows = kPairedRows;
constexpr int kChunk = kPairedChunk;
constexpr int kTileChunk = kRows * kChunk;
constexpr int kWidth = kLanes<float>;
static_assert(kChunk == kWidth && kPairedColumns == 2 * kWidth);

// Beyond these, fourth powers overflow or vanish.
constexpr float kSmallestMean = 0x1p-112f, kLargestMean = 0x1p112f;

// Calls visit(a chunk of each row) along the depth. Rows past the last repeat it.
template <class Visit>
SARDONYX_VECTOR_INLINE void for_each_chunk(const Product& source, int64_t first, const float* units,
                                           Visit visit) {
  for (int64_t segment = 0; segment < source.segments; ++segment) {
    const float* starts[kRows];
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      const int64_t row = min(first + r, source.rows - 1);
      starts[r] = reinterpret_cast<const float*>(
          source.table ? source.table[segment * source.table_pitch + row] + source.table_offset
                       : static_cast<const std::byte*>(source.a) + row * source.a_pitch);
    }
    for (int64_t k = 0; k < source.depth; k += kChunk, units += kChunk) {
      Floats chunks[kRows];
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) chunks[r] = load(starts[r] + k) * load(units);
      visit(chunks);
    }
  }
}

// The power of two that is nearest to the fourth root.
float unit_of(float mean) {
  constexpr int kFraction = 23, kBias = 127;
  const int exponent = ((bit_cast<int32_t>(mean) >> kFraction) - kBias + 2) >> 2;
  return bit_cast<float>((exponent + kBias) << kFraction);
}

bool scale_rows(const Product& source, const float* depth_units, const ScaledRows& to) {
  const int64_t depth = source.segments * source.depth;
  for (int64_t tile = 0; tile * kRows < source.rows; ++tile) {
    Floats powers[kRows] = {};
    Ints bits[kRows] = {};
    for_each_chunk(source, tile * kRows, depth_units, [&](const Floats(&chunks)[kRows]) {
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats squares = chunks[r] * chunks[r];
        powers[r] = fma(squares, squares, powers[r]);
        bits[r] |= bit_cast<Ints>(chunks[r]);
      }
    });

    Floats scales[kRows], surpluses[kRows] = {};
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      const float mean = sum_lanes(powers[r]) / static_cast<float>(depth);
      const bool is_zero = !any((bits[r] << 1) != 0);
      if (!is_zero && !(mean >= kSmallestMean && mean <= kLargestMean)) return false;
      const float unit = to.units[tile * kRows + r] = is_zero ? 0 : unit_of(mean);
      scales[r] = splat(is_zero ? 0 : 1 / unit);
    }

    float* piece = to.data + tile * kRows * to.piece_depth;
    int64_t step = 0;
    for_each_chunk(source, tile * kRows, depth_units, [&](const Floats(&chunks)[kRows]) {
      if (step == to.piece_depth) {
        piece += to.piece_pitch;
        step = 0;
      }
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats scaled = chunks[r] * scales[r];
        store(piece + step * kRows + r * kChunk, scaled);
        surpluses[r] = fma(scaled, _mm256_movehdup_ps(scaled), -surpluses[r]);
      }
      step += kChunk;
    });
    const float last_sign = depth / kChunk % 2 ? 1 : -1;
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      to.surpluses[tile * kRows + r] = last_sign * (surpluses[r][0] + surpluses[r][4]);
    }
  }
  return true;
}

// Every register is in use, so the instructions are pinned in an order that needs no more.
struct PairedTile : ProductTile<PlainMath<float>, kRows, 2> {
  SARDONYX_VECTOR_INLINE static Floats broadcast(const float& from) {
    Floats all;
    asm volatile("vbroadcastss %1, %0" : "=x"(all) : "m"(from));
    return all;
  }

  // sum += (a0 + b1) * (a1 + b0), or sum -= (a0 - b1) * (a1 - b0). Either adds a0 * b0 + a1 * b1.
  template <bool kNegative>
  SARDONYX_VECTOR_INLINE static void add_pair(Floats& sum, Floats a0, Floats a1, Floats b0, Floats b1) {
    Floats x, y;
    if constexpr (kNegative) {
      asm volatile("vsubps %2, %1, %0" : "=x"(x) : "x"(a0), "x"(b1));
      asm volatile("vsubps %2, %1, %0" : "=x"(y) : "x"(a1), "x"(b0));
      asm volatile("vfnmadd231ps %2, %1, %0" : "+x"(sum) : "x"(x), "x"(y));
    } else {
      asm volatile("vaddps %2, %1, %0" : "=x"(x) : "x"(a0), "x"(b1));
      asm volatile("vaddps %2, %1, %0" : "=x"(y) : "x"(a1), "x"(b0));
      multiply_add(sum, x, y);
    }
  }

  // One pair in four steps keeps the multipliers and the loads equally busy.
  template <bool kNegative>
  SARDONYX_VECTOR_INLINE void add_chunk(const float* a, const float* b) {
    SARDONYX_UNROLLED for (int half = 0; half < 2; ++half, a += 4, b += 4 * kPairedColumns) {
      const Floats pair[] = {load(b), load(b + kWidth), load(b + 2 * kWidth), load(b + 3 * kWidth)};
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats a0 = broadcast(a[r * kChunk]), a1 = broadcast(a[r * kChunk + 1]);
        add_pair<kNegative>(sums[r][0], a0, a1, pair[0], pair[2]);
        add_pair<kNegative>(sums[r][1], a0, a1, pair[1], pair[3]);
      }
      SARDONYX_UNROLLED for (int k = 2; k < 4; ++k) {
        const Floats left = load(b + k * kPairedColumns), right = load(b + k * kPairedColumns + kWidth);
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
          const Floats element = broadcast(a[r * kChunk + k]);
          multiply_add(sums[r][0], element, left);
          multiply_add(sums[r][1], element, right);
        }
      }
    }
  }

  SARDONYX_VECTOR_INLINE void start(const float* row_surpluses, const float* column_surpluses) {
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      SARDONYX_UNROLLED for (int v = 0; v < 2; ++v) sums[r][v] =
          splat(-row_surpluses[r]) - load(column_surpluses + v * kWidth);
    }
  }

  SARDONYX_VECTOR_INLINE void add_piece(const float* a, const float* b, const float* b_end,
                                        Prefetcher& next) {
    constexpr int64_t kWeights = kChunk * kPairedColumns;
    do {
      next.touch();
      add_chunk<false>(a, b);
      if (b + kWeights == b_end) break;
      add_chunk<true>(a + kTileChunk, b + kWeights);
      a += 2 * kTileChunk;
    } while ((b += 2 * kWeights) != b_end);
  }

  SARDONYX_VECTOR_INLINE void unscale(const float* row_units, const float* column_units) {
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      // Adding zero turns the -0 of a row or column of zeros into the 0 of a plain sum.
      SARDONYX_UNROLLED for (int v = 0; v < 2; ++v) sums[r][v] =
          fma(sums[r][v], row_units[r] * load(column_units + v * kWidth), Floats{});
    }
  }
};

[[gnu::noinline]] void write_ragged(const float* sums, const PairedEnding& ending, int64_t row,
                                    int64_t rows) {
  for (int64_t r = row; r < row + rows; ++r, sums += kPairedColumns) {
    for (int64_t j = 0; j < ending.columns; j += kWidth) {
      const int64_t count = min<int64_t>(kWidth, ending.columns - j);
      store_first(ending.c + r * ending.c_pitch + j, finished(load(sums + j), ending.finish, r, j, count),
                  count);
    }
  }
}

template <bool kFirst, bool kLast>
[[gnu::noinline]] void multiply_scaled(const PairedPiece piece, const PairedEnding* ending) {
  constexpr int64_t kBytes = sizeof(float), kRowBytes = kPairedColumns * kBytes;
  const int64_t touches = (piece.rows / kRows + 1) * (piece.depth / (2 * kChunk) + 1);
  Prefetcher next{reinterpret_cast<const char*>(piece.upcoming),
                  min<int64_t>(piece.upcoming_bytes * 9 / 8 / touches + 1, kCacheLine)};
  const int64_t whole_rows = kLast && ending->columns == kPairedColumns ? piece.rows / kRows * kRows : 0;
  const float* a = piece.a;
  for (int64_t row = 0; row < piece.rows; row += kRows, a += kRows * piece.a_pitch) {
    if constexpr (kLast) prefetch_rows<kRowBytes>(ending->footprint, row, 0, kRows);
    float* const sums = piece.sums + row * kPairedColumns;
    PairedTile tile;
    if constexpr (kFirst) {
      tile.start(piece.row_surpluses + row, piece.column_surpluses);
    } else {
      tile.read(reinterpret_cast<char*>(sums), kRowBytes);
    }
    tile.add_piece(a, piece.scaled, piece.scaled + piece.depth * kPairedColumns, next);

    if constexpr (kLast) tile.unscale(ending->row_units + row, ending->column_units);
    if (row < whole_rows) {
      tile.finish(ending->finish, row, 0);
      tile.write(reinterpret_cast<char*>(ending->c + row * ending->c_pitch), ending->c_pitch * kBytes);
      continue;
    }
    tile.write(reinterpret_cast<char*>(sums), kRowBytes);
    if constexpr (kLast) write_ragged(sums, *ending, row, min<int64_t>(kRows, piece.rows - row));
  }
}

template <class Math>
void multiply(const PairedPiece& piece, const PairedEnding* ending) {
  const auto* from = static_cast<const typename Math::Weight*>(piece.weights);
  const Floats left = load(piece.column_scales), right = load(piece.column_scales + kWidth);
  float* to = piece.scaled;
#pragma GCC unroll 4
  for (const float *scale = piece.depth_scales, *end = scale + piece.depth; scale < end; ++scale) {
    const Floats own = splat(*scale);
    store(to, Math::load_weights(from) * own * left);
    store(to + kWidth, Math::load_weights(from + kWidth) * own * right);
    from += kPairedColumns;
    to += kPairedColumns;
  }
  if (piece.is_first) {
    ending ? multiply_scaled<true, true>(piece, ending) : multiply_scaled<true, false>(piece, ending);
  } else {
    ending ? multiply_scaled<false, true>(piece, ending) : multiply_scaled<false, false>(piece, ending);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(PairedLoops,
                      {scale_rows, multiply<PlainMath<float>>, multiply<BFloat16Math>, multiply<Float16Math>})
#else
SARDONYX_EXPORT_LOOPS(PairedLoops, {})
#endif
