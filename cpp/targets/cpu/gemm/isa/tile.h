// A tile of sums in registers: how it grows by one segment of depth, and how it is finished.
#pragma once

#include "targets/cpu/gemm/microkernel.h"
#include "targets/cpu/machine/narrow.h"
#include "targets/cpu/machine/shuffles.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

// Six row pointers are as many as x86-64 has registers for, beside the loop's own.
constexpr int kMaxTileRows = 6;
// Streams of weights are fetched so many steps ahead: over the ends of pages, where the hardware stops.
constexpr int kStreamLead = 8;

template <class V>
SARDONYX_VECTOR_INLINE void multiply_add(V& sum, V a, V b) {
#if defined(SARDONYX_BUILD_AVX)
  // Left to choose among the instruction's three forms, GCC moves and spills the sums of an unrolled tile.
  if constexpr (std::is_same_v<V, Floats>) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  } else if constexpr (std::is_same_v<V, Doubles>) {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum = fma(a, b, sum);
}

SARDONYX_VECTOR_INLINE Floats plus(Floats sum, float factor, Floats x) { return fma(splat(factor), x, sum); }

// A microkernel's arithmetic. The others derive from this, and say what differs.
template <class T>
struct PlainMath {
  using Element = T;  // of A and C
  using Weight = T;   // of B
  static constexpr bool kFused = kHasFma && std::is_floating_point_v<T>;
  static constexpr int kMaxVectors = !std::is_same_v<T, float> || !kFused ? 2 : kVectorRegisters > 16 ? 4 : 3;
  static constexpr int kUnroll = kFused ? 4 : 1;
  static constexpr bool kKeepsWeights = false;
  static constexpr int kMaxRows = kMaxTileRows;
  static constexpr bool kAvailable = true;

  SARDONYX_VECTOR_INLINE static Vector<T> load_weights(const void* from) { return load_as<Vector<T>>(from); }
  SARDONYX_VECTOR_INLINE static void add_product(Vector<T>& sum, Vector<T> a, Vector<T> b) {
    multiply_add(sum, a, b);
  }
};

// Adds the products of neighbouring int16.
SARDONYX_VECTOR_INLINE void add_pair_products(UInts& sum, UInts a, UInts b) {
#if defined(__x86_64__)
  sum += bit_cast<UInts>(SARDONYX_X86(madd_epi16)(raw(a), raw(b)));
  asm volatile("" : "+v"(sum));  // or the products are all made first, and spilled
#elif defined(__aarch64__)
  const auto x = bit_cast<int16x8_t>(a), y = bit_cast<int16x8_t>(b);
  sum += bit_cast<UInts>(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  const auto low = [](UInts x) { return bit_cast<UInts>(bit_cast<Ints>(x << 16) >> 16); };
  const auto high = [](UInts x) { return bit_cast<UInts>(bit_cast<Ints>(x) >> 16); };
  sum += low(a) * low(b) + high(a) * high(b);
#endif
}

struct PairMath : PlainMath<uint32_t> {
  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
    add_pair_products(sum, a, b);
  }
};

struct Int8PairMath : PairMath {
  using Weight = uint16_t;
  static constexpr bool kAvailable = kWidensInRegisters;
  SARDONYX_VECTOR_INLINE static UInts load_weights(const void* from) {
    return bit_cast<UInts>(load_extended<int16_t>(static_cast<const int8_t*>(from)));
  }
};

// The sums of the products of neighbouring uint8 and int8, which must fit.
SARDONYX_VECTOR_INLINE Vector<int16_t> byte_pair_products(UInts a, UInts b) {
#if defined(SARDONYX_BUILD_AVX)
  return bit_cast<Shorts>(SARDONYX_X86(maddubs_epi16)(raw(a), raw(b)));
#else
  return (bit_cast<Shorts>(a) & 255) * (bit_cast<Shorts>(b << 8) >> 8) +
         (bit_cast<Shorts>(a >> 8) & 255) * (bit_cast<Shorts>(b) >> 8);
#endif
}

struct BFloat16Math : PlainMath<float> {
  using Weight = uint16_t;
  static constexpr int kUnroll = 2;
  static constexpr bool kAvailable = kWidensInRegisters;

  SARDONYX_VECTOR_INLINE static Floats load_weights(const void* from) { return load_bfloat16(from); }
};

struct Float16Math : BFloat16Math {
  SARDONYX_VECTOR_INLINE static Floats load_weights(const void* from) { return load_float16(from); }
};

template <class Math>
struct KeepingWeights : Math {
  static constexpr bool kKeepsWeights = true;
};

// The sums, one row of B, one element of A, and a product where that is a step of its own.
template <class Math>
constexpr int tile_rows(int vectors) {
  const int rows = (kVectorRegisters - vectors - (Math::kFused ? 1 : 2)) / vectors;
  return rows < Math::kMaxRows ? rows : Math::kMaxRows;
}

// Walks through memory that will be wanted next, two touches for each round of a tile's loop.
struct Prefetcher {
  const char* next;
  int64_t step;

  SARDONYX_VECTOR_INLINE void touch() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

template <int kColumns>
SARDONYX_VECTOR_INLINE void prefetch_rows(const Footprint& footprint, int64_t first, int64_t column,
                                          int rows) {
  for (int i = 0; i < footprint.count; ++i) {
    const auto [data, pitch, width] = footprint.arrays[i];
    if (column * width % kCacheLine >= kColumns * width)
      continue;  // an earlier panel has fetched these lines
    const std::byte* row = data + first * pitch + column * width;
    for (int r = 0; r < rows; ++r, row += pitch) {
      SARDONYX_UNROLLED for (int j = 0; j < kColumns * 4; j += kCacheLine) {
        if (j < kColumns * width) __builtin_prefetch(row + j, 0, 2);
      }
    }
  }
}

// kPanels panels side by side give a tile of few rows enough independent sums, and streams from memory.
template <class Math, int kRows, int kVectors, int kPanels = 1>
struct RegisterTile {
  using Element = typename Math::Element;
  using Sum = Vector<Element>;
  static constexpr int kAcross = kVectors * kPanels;
  static constexpr int kUnroll = kPanels == 1 ? Math::kUnroll : 1;
  static constexpr int kStepsPerTouch = 2;

  Sum sums[kRows][kAcross];
  char* kept;  // where the next row of B goes, if Math::kKeepsWeights

  SARDONYX_VECTOR_INLINE void clear() {
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) sums[r][v] = Sum{};
    }
  }

  // The last vector of a row has `last` lanes, which only a mask can make fewer than all.
  static constexpr bool is_masked(int v) { return kHasMasks && v + 1 == kAcross; }

  SARDONYX_VECTOR_INLINE static Sum load_vector(const void* row, int v, int64_t last) {
    const Element* const from = static_cast<const Element*>(row) + v * kLanes<Element>;
    return is_masked(v) ? load_first(from, last) : load(from);
  }

  SARDONYX_VECTOR_INLINE void read(const char* from, int64_t pitch, int64_t last = kLanes<Element>) {
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r, from += pitch) {
      SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) sums[r][v] = load_vector(from, v, last);
    }
  }

  SARDONYX_VECTOR_INLINE void write(char* to, int64_t pitch, int64_t last = kLanes<Element>) const {
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r, to += pitch) {
      SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
        Element* const place = reinterpret_cast<Element*>(to) + v * kLanes<Element>;
        is_masked(v) ? store_first(place, sums[r][v], last) : store(place, sums[r][v]);
      }
    }
  }

  // A step may be several narrow elements, at any address, whose bits no arithmetic may touch.
  SARDONYX_VECTOR_INLINE static Sum broadcast(const Element* from) {
#ifdef __aarch64__
    if constexpr (std::is_same_v<Element, float>)
      return vdupq_n_f32(load_as<float>(from));  // which joins its product
#endif
    using Bits = std::conditional_t<sizeof(Element) == 4, uint32_t, uint64_t>;
    return bit_cast<Sum>(splat(load_as<Bits>(from)));
  }

  // Arm's dot products can take one lane of A, which saves the broadcast.
  SARDONYX_VECTOR_INLINE static void add_product(Sum& sum, Sum elements, Sum weights) {
    if constexpr (requires { Math::add_by_lane(sum, elements[0], weights); })
      return Math::add_by_lane(sum, elements[0], weights);
    Math::add_product(sum, elements, weights);
  }

  SARDONYX_VECTOR_INLINE void step(const Element* const (&a)[kRows], int64_t k, const char* b,
                                   int64_t panel_pitch) {
    constexpr int kPitch = kLanes<Element> * sizeof(typename Math::Weight);
    Sum elements[kRows];
    SARDONYX_UNROLLED for (int p = 0; p < kPanels; ++p) {
      if constexpr (kPanels > 1) {
        SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Sum weights = Math::load_weights(b + p * panel_pitch + v * kPitch);
          SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
            if (p == 0 && v == 0) elements[r] = broadcast(a[r] + k);
            add_product(sums[r][p * kVectors + v], elements[r], weights);
          }
        }
      } else {
        Sum weights[kVectors];
        SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = Math::load_weights(b + v * kPitch);
        if constexpr (Math::kKeepsWeights) {
          SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v, kept += kVectorBytes) store(kept, weights[v]);
        }
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
          elements[r] = broadcast(a[r] + k);
          SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
            add_product(sums[r][v], elements[r], weights[v]);
          }
        }
      }
    }
  }

  SARDONYX_VECTOR_INLINE static void fetch_streams(const char* b, int64_t panel_pitch) {
    constexpr int kBytes = kVectors * kLanes<Element> * sizeof(typename Math::Weight);
    SARDONYX_UNROLLED for (int p = 0; p < kPanels; ++p) {
      SARDONYX_UNROLLED for (int i = 0; i < kBytes; i += kCacheLine)
          __builtin_prefetch(b + p * panel_pitch + i);
    }
  }

  // `ends` point just past each row's segment, so that one counter both indexes them and ends the loop.
  SARDONYX_VECTOR_INLINE void add_segment(const Element* const (&ends)[kRows], int64_t depth, const char*& b,
                                          int64_t b_pitch, int64_t panel_pitch, Prefetcher& prefetcher) {
    int64_t k = -depth;
    if constexpr (kUnroll > 1) {
      for (; k % kUnroll != 0; ++k, b += b_pitch) step(ends, k, b, panel_pitch);
    }
    for (; k != 0; k += kUnroll) {
      SARDONYX_UNROLLED for (int u = 0; u < kUnroll; ++u, b += b_pitch) {
        // A stream runs down a packed panel, or along a row of a matrix.
        if constexpr (kPanels > 1) fetch_streams(b + kStreamLead * min(b_pitch, panel_pitch), panel_pitch);
        if (kPanels == 1 && u % kStepsPerTouch == 0) prefetcher.touch();
        step(ends, k + u, b, panel_pitch);
      }
    }
  }

  SARDONYX_VECTOR_INLINE void apply(const TileEpilogue& how, int64_t row, int64_t column,
                                    int64_t last = kLanes<Element>) {
    for (int i = 0; i < how.addend_count; ++i) {
      const int64_t pitch = how.addends[i].pitch;
      const float* addend = how.addends[i].data + row * pitch + column;
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r, addend += pitch) {
        SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) sums[r][v] += load_vector(addend, v, last);
      }
    }
    if (!how.clamps) return;
    const Floats low = splat(how.low), high = splat(how.high);
    SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
      SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) sums[r][v] = min(max(sums[r][v], low), high);
    }
  }
};

// The same for the first `count` lanes of one vector.
SARDONYX_VECTOR_INLINE Floats finished(Floats sum, const TileEpilogue& how, int64_t row, int64_t column,
                                       int64_t count) {
  for (int i = 0; i < how.addend_count; ++i) {
    const float* addend = how.addends[i].data + row * how.addends[i].pitch + column;
    sum += count == kLanes<float> ? load(addend) : load_first(addend, count);
  }
  return how.clamps ? min(max(sum, splat(how.low)), splat(how.high)) : sum;
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
