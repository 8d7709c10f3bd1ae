// A block's scale is applied to its sum. Float rows meet codes from which the zero point's whole part has
// been taken, so that a weight of zero hides its input; what is left of it is taken off with the row's sum.
#include "targets/cpu/gemm/quantized/isa/codes.h"

#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kAcross = kQuantizedPanelVectors;
constexpr int kWidth = kAcross * kLanes<float>;
constexpr int kRowBytes = kAcross * kVectorBytes;
constexpr int kTileRows = 4;
// One stream from memory needs this much in flight, across pages, where the hardware stops looking ahead.
constexpr int64_t kPrefetchBytes = 2048;
// The bits of 2^100. Below it, no sum of a block overflows before it is scaled.
constexpr int32_t kLargestStaged = (127 + 100) << 23;
// Adding this rounds to an integer, and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

#ifdef __x86_64__
#define SARDONYX_IN_VECTOR_REGISTER "+v"
#else
#define SARDONYX_IN_VECTOR_REGISTER "+w"
#endif

using Shorts = Vector<int16_t>;
using Quad = Vector<float, 4>;
using QuadBits = Vector<int32_t, 4>;

template <Code kCode>
constexpr int kBits = kCode == Code::Nibble ? 4 : 8;
template <Code kCode>
constexpr int kPerWord = 32 / kBits<kCode>;

// The number from which a float's units lie at the place of code `index` in its half of a word.
template <Code kCode>
constexpr float code_origin(int index) {
  return kCode == Code::Float8 ? 0 : static_cast<float>(1 << (23 - index * kBits<kCode> % 16));
}

// Code `index` of each word, plus its origin. An integer is masked where it lies, together with an exponent.
template <Code kCode>
SARDONYX_VECTOR_INLINE Floats decode(UInts words, int index, const Float8Decoding& float8) {
  const int position = index * kBits<kCode>;
  if constexpr (kCode == Code::Float8) {
    const UInts top = words << (24 - position);
    const UInts small = bit_cast<UInts>(bit_cast<Ints>(top) >> float8.shift) & float8.mask;
    const UInts special = bit_cast<UInts>((top & float8.special_mask) == float8.special);
    return bit_cast<Floats>(small | (special & float8.special_bits)) * float8.factor;
  } else {
    UInts half = (position < 16 ? words : words >> 16) | 0xffff0000;
    asm("" : SARDONYX_IN_VECTOR_REGISTER(half));  // or GCC makes two operations of each mask
    const uint32_t mask = ((1u << kBits<kCode>)-1) << position % 16;
    return bit_cast<Floats>(half & (mask | bit_cast<uint32_t>(code_origin<kCode>(index))));
  }
}

SARDONYX_VECTOR_INLINE Floats whole_part(Floats zero_point) { return zero_point + kRounder - kRounder; }

// The same block of neighbouring panels, whose vectors are numbered across all of them.
struct Block {
  const std::byte* scales;
  const std::byte* words;
  int64_t panel_bytes;
  const QuantizedLayout& layout;

  SARDONYX_VECTOR_INLINE Block(const std::byte* panel, const QuantizedLayout& layout, int64_t index)
      : scales(panel + index * layout.block_bytes),
        words(scales + (layout.has_zero_points ? 2 : 1) * kRowBytes),
        panel_bytes(layout.blocks * layout.block_bytes),
        layout(layout) {}

  template <class V>
  SARDONYX_VECTOR_INLINE V read(const std::byte* row, int v) const {
    return load_as<V>(row + v / kAcross * panel_bytes + v % kAcross * kVectorBytes);
  }
  SARDONYX_VECTOR_INLINE Floats scale(int v) const { return read<Floats>(scales, v); }
  SARDONYX_VECTOR_INLINE Floats zero_point(int v) const {
    return layout.has_zero_points ? read<Floats>(scales + kRowBytes, v) : splat(layout.zero_point);
  }

  // Several panels are too short a stream each, so they look ahead to the next group.
  template <int kPanels = 1>
  SARDONYX_VECTOR_INLINE void prefetch_after(const std::byte* row) const {
    SARDONYX_UNROLLED for (int p = 0; p < kPanels; ++p) {
      SARDONYX_UNROLLED for (int line = 0; line < kRowBytes; line += kCacheLine) {
        __builtin_prefetch(row + p * panel_bytes + (kPanels == 1 ? kPrefetchBytes : kPanels * panel_bytes) +
                           line);
      }
    }
  }
};

SARDONYX_VECTOR_INLINE QuadBits magnitude_bits(Quad x) { return bit_cast<QuadBits>(x) & INT32_MAX; }
SARDONYX_VECTOR_INLINE int32_t largest_lane(QuadBits bits) {
  return fold_lanes(bits, [](auto a, auto b) { return max(a, b); });
}

bool stage_floats(const float* from, const QuantizedLayout& layout, const StagedRows& to, int64_t row) {
  const int64_t block = layout.block, blocks = layout.blocks;
  float* elements = reinterpret_cast<float*>(to.elements) + row * block * blocks;
  QuadBits largest{};
  for (int64_t b = 0; b < blocks; ++b) {
    Quad sum{};
    for (int64_t k = 0; k < block; k += 4, from += 4, elements += 4) {
      const Quad x = load_as<Quad>(from);
      largest = max(largest, magnitude_bits(x));
      sum += x;
      store(elements, x);
    }
    to.sums[row * blocks + b] = sum_lanes(sum);
  }
  return largest_lane(largest) < kLargestStaged;
}

// Of each eight elements the even ones come first, to meet the low nibbles of a word.
bool stage_int8(const float* from, const QuantizedLayout& layout, const StagedRows& to, int64_t row) {
  const int64_t block = layout.block, blocks = layout.blocks;
  std::byte* elements = to.elements + row * block * blocks;
  for (int64_t b = 0; b < blocks; ++b) {
    QuadBits lanes{};
    for (int64_t k = 0; k < block; k += 4) lanes = max(lanes, magnitude_bits(load_as<Quad>(from + k)));
    const int32_t bits = largest_lane(lanes);
    if (bits >= kLargestStaged) return false;
    const float largest = bit_cast<float>(bits);
    const float factor = largest > 0x1p-120f ? 127 / largest : 0;
    Quad sum{};
    for (int64_t k = 0; k < block; k += 8, from += 8, elements += 8) {
      const Quad first = load_as<Quad>(from) * factor + kRounder;
      const Quad second = load_as<Quad>(from + 4) * factor + kRounder;
      sum += (first - kRounder) + (second - kRounder);
      using Bytes = Vector<uint8_t, 16>;
      store(elements, __builtin_shufflevector(bit_cast<Bytes>(first), bit_cast<Bytes>(second), 0, 8, 16, 24,
                                              4, 12, 20, 28));
    }
    const float scale = largest / 127;
    to.scales[row * blocks + b] = scale;
    to.sums[row * blocks + b] = scale * sum_lanes(sum);
  }
  return true;
}

// Adds a block's part to the sums of one row, which stay in memory to leave the registers to the block.
SARDONYX_VECTOR_INLINE void add_block(float* sums, Floats products, float row_sum, Floats zero_point,
                                      Floats scale) {
  store(sums, fma(fma(zero_point, splat(-row_sum), products), scale, load(sums)));
}

template <Code kCode>
struct FloatTile {
  template <int kRows, int kPanels>
  static void run(const std::byte* panel, const QuantizedLayout& shared, const StagedRows& staged,
                  int64_t row, float* sums, int64_t pitch) {
    constexpr int kChains = kRows * kPanels == 1 ? 2 : 1;  // enough independent sums to hide their latency
    constexpr int kVectors = kPanels * kAcross, kPlaces = kPerWord<kCode> / 2;
    const QuantizedLayout layout = shared;
    const int64_t depth = layout.block * layout.blocks;
    const float* a = reinterpret_cast<const float*>(staged.elements) + row * depth;
    const float* row_sums = staged.sums + row * layout.blocks;
    for (int64_t b = 0; b < layout.blocks; ++b) {
      const Block block(panel, layout, b);
      block.prefetch_after<kPanels>(block.scales);
      Floats products[kRows][kVectors][kChains] = {}, zeros[kVectors][kPlaces];
      SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats zero = whole_part(block.zero_point(v));
        SARDONYX_UNROLLED for (int i = 0; i < kPlaces; ++i) zeros[v][i] = zero + code_origin<kCode>(i);
      }
      const std::byte* words = block.words;
      for (int64_t k = 0; k < layout.block; k += kPerWord<kCode>, a += kPerWord<kCode>, words += kRowBytes) {
        block.prefetch_after<kPanels>(words);
        SARDONYX_UNROLLED for (int first = 0; first < kVectors; first += kAcross) {
          SARDONYX_UNROLLED for (int i = 0; i < kPerWord<kCode>; ++i) {
            Floats codes[kAcross];
            SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
              codes[v] = decode<kCode>(block.read<UInts>(words, first + v), i, layout.float8) -
                         zeros[first + v][i % kPlaces];
            }
            SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
              const Floats element = splat(a[r * depth + i]);
              SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
                multiply_add(products[r][first + v][i % kChains], element, codes[v]);
              }
            }
          }
        }
      }
      SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats zero_point = block.zero_point(v) - whole_part(block.zero_point(v)),
                     scale = block.scale(v);
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
          if constexpr (kChains > 1) products[r][v][0] += products[r][v][1];
          add_block(sums + r * pitch + v * kLanes<float>, products[r][v][0], row_sums[r * layout.blocks + b],
                    zero_point, scale);
        }
      }
    }
  }
};

// Adds the products of neighbouring bytes: unsigned ones of `codes` and signed ones of `elements`.
SARDONYX_VECTOR_INLINE void add_byte_products(Shorts& sums, UInts codes, UInts elements) {
#if defined(SARDONYX_BUILD_AVX512)
  sums += bit_cast<Shorts>(_mm512_maddubs_epi16(bit_cast<__m512i>(codes), bit_cast<__m512i>(elements)));
#elif defined(SARDONYX_BUILD_AVX2)
  sums += bit_cast<Shorts>(_mm256_maddubs_epi16(bit_cast<__m256i>(codes), bit_cast<__m256i>(elements)));
  asm volatile("" : "+v"(sums));  // or the products are all made first, and spilled
#else
  const auto pairs = bit_cast<Shorts>(codes);
  sums += (pairs & 255) * (bit_cast<Shorts>(elements << 8) >> 8) +
          (pairs >> 8) * (bit_cast<Shorts>(elements) >> 8);
#endif
}

struct Int8Tile {
  // Sixteen products of a nibble and an int8 fit in an int16, and a column has two of those.
  static constexpr int64_t kLongestRun = 32;

  template <int kRows, int kPanels>
  static void run(const std::byte* panel, const QuantizedLayout& shared, const StagedRows& staged,
                  int64_t row, float* sums, int64_t pitch) {
    constexpr int kVectors = kPanels * kAcross;
    const QuantizedLayout layout = shared;
    const int64_t depth = layout.block * layout.blocks;
    const std::byte* a = staged.elements + row * depth;
    const float* row_sums = staged.sums + row * layout.blocks;
    const float* row_scales = staged.scales + row * layout.blocks;
    for (int64_t b = 0; b < layout.blocks; ++b) {
      const Block block(panel, layout, b);
      block.prefetch_after<kPanels>(block.scales);
      const std::byte* words = block.words;
      for (int64_t left = layout.block; left > 0; left -= kLongestRun) {
        Shorts products[kRows][kVectors] = {};
        for (const std::byte* end = a + min(left, kLongestRun); a != end; a += 8, words += kRowBytes) {
          block.prefetch_after<kPanels>(words);
          SARDONYX_UNROLLED for (int part = 0; part < 2 * kPanels; ++part) {
            const int first = part / 2 * kAcross, half = part % 2;
            UInts codes[kAcross];
            SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
              codes[v] = block.read<UInts>(words, first + v) >> 4 * half & 0x0f0f0f0f;
            }
            SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
              const UInts elements = splat(load_as<uint32_t>(a + r * depth + 4 * half));
              SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
                add_byte_products(products[r][first + v], codes[v], elements);
              }
            }
          }
        }
        SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
          // The block's zero point is taken off with its last run.
          const Floats zero_point = left <= kLongestRun ? block.zero_point(v) : Floats{};
          const Floats scale = block.scale(v);
          SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
            UInts whole{};
            add_pair_products(whole, bit_cast<UInts>(products[r][v]), splat(0x10001u));
            add_block(sums + r * pitch + v * kLanes<float>,
                      convert_lanes<float>(bit_cast<Ints>(whole)) * row_scales[r * layout.blocks + b],
                      row_sums[r * layout.blocks + b], zero_point, scale);
          }
        }
      }
    }
  }
};

template <class Tile>
void multiply_panels(const std::byte* panels, int64_t count, const QuantizedLayout& layout,
                     const StagedRows& staged, int64_t row, int64_t rows, float* sums) {
  const int64_t pitch = count * kWidth, panel_bytes = layout.blocks * layout.block_bytes;
  __builtin_memset(sums, 0, rows * pitch * sizeof(float));
  int64_t p = 0;
  for (; rows == 1 && p + kStreamedPanels <= count; p += kStreamedPanels) {
    Tile::template run<1, kStreamedPanels>(panels + p * panel_bytes, layout, staged, row, sums + p * kWidth,
                                           pitch);
  }
  for (; p < count; ++p) {
    const std::byte* panel = panels + p * panel_bytes;
    float* to = sums + p * kWidth;
    int64_t r = 0;
    for (; r + kTileRows <= rows; r += kTileRows)
      Tile::template run<kTileRows, 1>(panel, layout, staged, row + r, to + r * pitch, pitch);
    for (; r < rows; ++r) Tile::template run<1, 1>(panel, layout, staged, row + r, to + r * pitch, pitch);
  }
}

template <Code kCode>
void dequantize(const std::byte* panel, const QuantizedLayout& shared, int64_t first, int64_t count,
                float* to) {
  const QuantizedLayout layout = shared;
  for (int64_t b = first / layout.block, k = first % layout.block; count > 0; ++b, k = 0) {
    const Block block(panel, layout, b);
    for (; k < layout.block && count > 0; k += kPerWord<kCode>, count -= kPerWord<kCode>) {
      const std::byte* words = block.words + k / kPerWord<kCode> * kRowBytes;
      block.prefetch_after(words);
      SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
        const Floats zero_point = block.zero_point(v), scale = block.scale(v);
        const auto word = load_as<UInts>(words + v * kVectorBytes);
        SARDONYX_UNROLLED for (int i = 0; i < kPerWord<kCode>; ++i) {
          const Floats code = decode<kCode>(word, i, layout.float8);
          store(to + i * kWidth + v * kLanes<float>, (code - code_origin<kCode>(i) - zero_point) * scale);
        }
      }
      to += kPerWord<kCode> * kWidth;
    }
  }
}

template <Code kCode>
constexpr QuantizedProduct kFloatProduct{stage_floats, multiply_panels<FloatTile<kCode>>};

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(QuantizedLoops,
                      {kWidth,
                       {kFloatProduct<Code::Nibble>, kFloatProduct<Code::Byte>, kFloatProduct<Code::Float8>},
                       {stage_int8, multiply_panels<Int8Tile>},
                       {dequantize<Code::Nibble>, dequantize<Code::Byte>, dequantize<Code::Float8>}})
