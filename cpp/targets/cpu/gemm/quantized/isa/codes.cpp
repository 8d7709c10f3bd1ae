// A block's scale is applied to its sum. Float rows meet codes from which the zero point's whole part has
// been taken, so that a weight of zero hides its input; what is left of it is taken off with the row's sum.
#include "targets/cpu/gemm/quantized/isa/codes.h"

#include "targets/cpu/gemm/isa/dots.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kAcross = kQuantizedPanelVectors;
constexpr int kWidth = kAcross * kLanes<float>;
constexpr int kRowBytes = kAcross * kVectorBytes;
constexpr int kTileRows = 4;
// A stream from memory needs this much in flight, across pages, where the hardware stops looking ahead.
constexpr int64_t kPrefetchBytes = 1536;
// The bits of 2^80. Below it, no sum of a block overflows before it is scaled: a float8 code is under 2^16.
constexpr int32_t kLargestStaged = (127 + 80) << 23;
constexpr uint32_t kUpperHalf = 0xffff0000;

using Quad = Vector<float, 4>;
using QuadBits = Vector<int32_t, 4>;

template <Code kCode>
constexpr int kBits = bits_of(kCode);
template <Code kCode>
constexpr int kPerWord = 32 / kBits<kCode>;

// The number from which a float's units lie at the place of code `index` in its half of a word.
template <Code kCode>
constexpr float code_origin(int index) {
  return is_integer_code(kCode) ? static_cast<float>(1 << (23 - index * kBits<kCode> % 16)) : 0;
}

// The level that the low four bits of each lane pick.
SARDONYX_VECTOR_INLINE Floats level_at(const float* levels, UInts index) {
#if defined(SARDONYX_BUILD_AVX512)
  return _mm512_permutexvar_ps(raw(index), load(levels));
#elif defined(SARDONYX_BUILD_AVX2)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(levels), raw(index)),
                          _mm256_permutevar8x32_ps(load(levels + 8), raw(index)),
                          bit_cast<Floats>(index << 28));
#elif defined(__aarch64__)
  return bit_cast<Floats>(vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(levels)),
                                     bit_cast<uint8x16_t>((index & 15) * 0x04040404 + 0x03020100)));
#else
  return Floats{levels[index[0] & 15], levels[index[1] & 15], levels[index[2] & 15], levels[index[3] & 15]};
#endif
}

// Code `index` of each word, plus its origin. An integer is masked where it lies, together with an exponent.
template <Code kCode>
SARDONYX_VECTOR_INLINE Floats decode(UInts words, int index, const QuantizedLayout& layout,
                                     UInts upper = splat(kUpperHalf)) {
  const int position = index * kBits<kCode>;
  if constexpr (kCode == Code::Level) {
    return level_at(layout.levels, words >> position);
  } else if constexpr (kCode == Code::Float8) {
    const Float8Decoding& float8 = layout.float8;
    const UInts top = words << (24 - position);
    const UInts small = bit_cast<UInts>(bit_cast<Ints>(top) >> float8.shift) & float8.mask;
    const UInts special = bit_cast<UInts>((top & float8.special_mask) == float8.special);
    return bit_cast<Floats>(small | (special & float8.special_bits)) * float8.factor;
  } else {
    UInts half = (position < 16 ? words : words >> 16) | upper;
    asm("" : SARDONYX_IN_VECTOR_REGISTER(half));  // or GCC makes two operations of each mask
    const uint32_t mask = ((1u << kBits<kCode>)-1) << position % 16;
    return bit_cast<Floats>(half & (mask | bit_cast<uint32_t>(code_origin<kCode>(index))));
  }
}

SARDONYX_VECTOR_INLINE Floats whole_part(Floats zero_point) { return zero_point + kRounder - kRounder; }

// The same block of several panels, whose vectors are numbered across all of them.
struct Block {
  const std::byte* scales;
  const std::byte* zero_points;
  const std::byte* words;
  int64_t panel_pitch;
  const QuantizedLayout& layout;

  SARDONYX_VECTOR_INLINE Block(const std::byte* panel, const QuantizedLayout& layout, int64_t index,
                               int64_t apart = 1)
      : scales(panel + index * layout.block_bytes),
        zero_points(scales + (layout.has_narrow_scales ? kRowBytes / 2 : kRowBytes)),
        words(zero_points + (layout.has_zero_points ? kRowBytes : 0)),
        panel_pitch(apart * layout.blocks * layout.block_bytes),
        layout(layout) {}

  template <class V>
  SARDONYX_VECTOR_INLINE V read(const std::byte* row, int v) const {
    return load_as<V>(row + v / kAcross * panel_pitch + v % kAcross * kVectorBytes);
  }
  SARDONYX_VECTOR_INLINE Floats scale(int v) const {
    static_assert(kAcross == 2);
    if (!layout.has_narrow_scales) return read<Floats>(scales, v);
    const auto pairs = read<UInts>(scales, v - v % 2);
    return bit_cast<Floats>(v % 2 ? pairs & kUpperHalf : pairs << 16);
  }
  SARDONYX_VECTOR_INLINE Floats zero_point(int v) const {
    return layout.has_zero_points ? read<Floats>(zero_points, v) : splat(layout.zero_point);
  }

  template <int kPanels = 1>
  SARDONYX_VECTOR_INLINE void prefetch_after(const std::byte* row) const {
    SARDONYX_UNROLLED for (int p = 0; p < kPanels; ++p) {
      SARDONYX_UNROLLED for (int line = 0; line < kRowBytes; line += kCacheLine) {
        __builtin_prefetch(row + p * panel_pitch + kPrefetchBytes + line);
      }
    }
  }
};

// Where the sums of a tile's rows and vectors lie. Its panels are so many `apart`.
struct TileSums {
  float* data;
  int64_t pitch;
  int64_t apart;

  SARDONYX_VECTOR_INLINE float* at(int r, int v) const {
    return data + r * pitch + v / kAcross * apart * kWidth + v % kAcross * kLanes<float>;
  }
};

SARDONYX_VECTOR_INLINE QuadBits magnitude_bits(Quad x) { return bit_cast<QuadBits>(x) & INT32_MAX; }

bool stage_floats(const float* from, const QuantizedLayout& layout, std::byte* to) {
  const int64_t block = layout.block, blocks = layout.blocks;
  QuadBits largest{};
  for (int64_t b = 0; b < blocks; ++b) {
    Quad sum{};
    for (int64_t k = 0; k < block; k += 4, from += 4, to += sizeof(Quad)) {
      const Quad x = load_as<Quad>(from);
      largest = max(largest, magnitude_bits(x));
      sum += x;
      store(to, x);
    }
    store(to, BlockSummary{-sum_lanes(sum), 1});
    to += sizeof(BlockSummary);
  }
  return largest_lane(largest) < kLargestStaged;
}

// Of each eight elements the even ones come first, to meet the low nibbles of a word.
bool stage_int8(const float* from, const QuantizedLayout& layout, std::byte* to) {
  const int64_t block = layout.block, blocks = layout.blocks;
  for (int64_t b = 0; b < blocks; ++b) {
    QuadBits lanes{};
    for (int64_t k = 0; k < block; k += 4) lanes = max(lanes, magnitude_bits(load_as<Quad>(from + k)));
    const int32_t bits = largest_lane(lanes);
    if (bits >= kLargestStaged) return false;
    const float largest = bit_cast<float>(bits);
    const float factor = largest > 0x1p-120f ? 127 / largest : 0;
    Quad sum{};
    for (int64_t k = 0; k < block; k += 8, from += 8, to += 8) {
      const Quad first = load_as<Quad>(from) * factor + kRounder;
      const Quad second = load_as<Quad>(from + 4) * factor + kRounder;
      sum += (first - kRounder) + (second - kRounder);
      using Bytes = Vector<uint8_t, 16>;
      store(to, __builtin_shufflevector(bit_cast<Bytes>(first), bit_cast<Bytes>(second), 0, 8, 16, 24, 4, 12,
                                        20, 28));
    }
    const float scale = largest / 127;
    store(to, BlockSummary{-scale * sum_lanes(sum), scale});
    to += sizeof(BlockSummary);
  }
  return true;
}

// Adds a block's part to the sums of one row, which stay in memory to leave the registers to the block.
SARDONYX_VECTOR_INLINE void add_block(float* sums, Floats products, float negated_sum, Floats zero_point,
                                      Floats scale) {
  store(sums, fma(fma(zero_point, splat(negated_sum), products), scale, load(sums)));
}

template <Code kCode>
struct FloatTile {
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const std::byte* panel, const QuantizedLayout& shared, const std::byte* a,
                                    int64_t a_pitch, TileSums sums) {
    constexpr int kVectors = kPanels * kAcross, kPlaces = kPerWord<kCode> / 2;
    UInts upper = splat(kUpperHalf);
    const QuantizedLayout layout = shared;
    for (int64_t b = 0; b < layout.blocks; ++b, a += sizeof(BlockSummary)) {
      const Block block(panel, layout, b, sums.apart);
      block.prefetch_after<kPanels>(block.scales);
      Floats products[kRows][kVectors] = {}, zeros[kVectors][kPlaces];
      SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats zero = whole_part(block.zero_point(v));
        SARDONYX_UNROLLED for (int i = 0; i < kPlaces; ++i) zeros[v][i] = zero + code_origin<kCode>(i);
      }
      const std::byte* words = block.words;
      for (int64_t k = 0; k < layout.block;
           k += kPerWord<kCode>, a += kPerWord<kCode> * sizeof(float), words += kRowBytes) {
        block.prefetch_after<kPanels>(words);
        SARDONYX_UNROLLED for (int first = 0; first < kVectors; first += kAcross) {
          SARDONYX_UNROLLED for (int i = 0; i < kPerWord<kCode>; ++i) {
            // With that constant in a register too, AVX2 would spill a sum.
            if (kRows == kTileRows && kCode == Code::Byte && i % kPlaces == 0) asm volatile("" : "+m"(upper));
            Floats codes[kAcross];
            SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
              codes[v] = decode<kCode>(block.read<UInts>(words, first + v), i, layout, upper) -
                         zeros[first + v][i % kPlaces];
            }
            SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
              const Floats element = splat(load_as<float>(a + r * a_pitch + i * sizeof(float)));
              SARDONYX_UNROLLED for (int v = 0; v < kAcross; ++v) {
                multiply_add(products[r][first + v], element, codes[v]);
              }
            }
          }
        }
      }
      SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
        const Floats zero_point = block.zero_point(v) - whole_part(block.zero_point(v)),
                     scale = block.scale(v);
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
          add_block(sums.at(r, v), products[r][v], load_as<BlockSummary>(a + r * a_pitch).negated_sum,
                    zero_point, scale);
        }
      }
    }
  }
};

// Sums the products of nibbles and int8 as two int16 in each lane. Sixteen of those products fit in one.
struct NibblePairs {
  SARDONYX_VECTOR_INLINE static void add(UInts& sum, UInts codes, UInts elements) {
    sum = bit_cast<UInts>(bit_cast<Shorts>(sum) + byte_pair_products(codes, elements));
    asm volatile("" : SARDONYX_IN_VECTOR_REGISTER(sum));  // or the products are all made first, and spilled
  }
  SARDONYX_VECTOR_INLINE static UInts total(UInts sum) {
    UInts whole{};
    add_pair_products(whole, sum, splat(0x10001u));
    return whole;
  }
};

// A nibble in a byte is the same number whether or not the instruction takes it as signed.
template <class Math>
struct NibbleDots {
  SARDONYX_VECTOR_INLINE static void add(UInts& sum, UInts codes, UInts elements) {
    Math::add_product(sum, codes, elements);
  }
  SARDONYX_VECTOR_INLINE static UInts total(UInts sum) { return sum; }
};

// A block goes in runs of `kWords` words, each of which is summed as integers and then scaled. A run is
// unrolled and a block of one run has no loop, which leaves the registers to the sums.
template <class Sums, int kWords, bool kIsOneRun>
struct Int8Tile {
  template <int kRows, int kPanels>
  [[gnu::noinline]] static void run(const std::byte* panel, const QuantizedLayout& shared, const std::byte* a,
                                    int64_t a_pitch, TileSums sums) {
    constexpr int kRun = kWords * kPerWord<Code::Nibble>, kVectors = kPanels * kAcross;
    const QuantizedLayout layout = shared;
    for (int64_t b = 0; b < layout.blocks; ++b, a += sizeof(BlockSummary)) {
      const Block block(panel, layout, b, sums.apart);
      const std::byte* words = block.words;
      for (int64_t left = kIsOneRun ? kRun : layout.block; left > 0;
           left -= kRun, a += kRun, words += kWords * kRowBytes) {
        UInts products[kRows][kVectors] = {};
        SARDONYX_UNROLLED for (int quad = 0; quad < 2 * kWords; ++quad) {
          if (quad == 0 || quad % 2)  // a row at a time, since a burst stalls
            block.prefetch_after<kPanels>(quad ? words + quad / 2 * kRowBytes : block.scales);
          UInts codes[kVectors];
          SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
            codes[v] = block.read<UInts>(words + quad / 2 * kRowBytes, v) >> quad % 2 * 4 & 0x0f0f0f0f;
          }
          SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
            const UInts elements = splat(load_as<uint32_t>(a + r * a_pitch + 4 * quad));
            SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v)
                Sums::add(products[r][v], codes[v], elements);
          }
        }
        Floats zero_points[kVectors] = {}, scales[kVectors];
        SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
          if (left == kRun) zero_points[v] = block.zero_point(v);  // taken off with the last run
          scales[v] = block.scale(v);
        }
        SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r) {
          const auto* summary = reinterpret_cast<const BlockSummary*>(a + r * a_pitch + left);
          const Floats row_scale = splat(summary->scale);
          const float row_sum = summary->negated_sum;
          SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
            add_block(sums.at(r, v),
                      convert_lanes<float>(bit_cast<Ints>(Sums::total(products[r][v]))) * row_scale, row_sum,
                      zero_points[v], scales[v]);
          }
        }
      }
    }
  }
};

// Every tile adds a sum's terms in the same order, so its bits do not depend on how the work was cut. Tiles
// are not inlined here, where GCC makes them a third slower.
template <class Tile>
void multiply_panels(const std::byte* panels, int64_t count, const QuantizedLayout& layout,
                     const std::byte* a, int64_t a_pitch, int64_t rows, float* sums) {
  const int64_t pitch = count * kWidth, panel_bytes = layout.blocks * layout.block_bytes;
  __builtin_memset(sums, 0, rows * pitch * sizeof(float));
  const auto run = [&]<int kRows, int kPanels>(int64_t row, int64_t panel, int64_t apart) {
    Tile::template run<kRows, kPanels>(panels + panel * panel_bytes, layout, a + row * a_pitch, a_pitch,
                                       {sums + row * pitch + panel * kWidth, pitch, apart});
  };
  // Each stream runs on through its share of the panels, since the hardware only follows a long one.
  const int64_t share = rows == 1 ? count / kStreamedPanels : 0;
  for (int64_t p = 0; p < share; ++p) run.template operator()<1, kStreamedPanels>(0, p, share);
  int64_t p = share * kStreamedPanels;
  for (; rows == 1 && p + 2 <= count; p += 2) run.template operator()<1, 2>(0, p, 1);
  for (; p < count; ++p) {
    for (int64_t r = 0; r < rows; r += kTileRows)
      with_constant<kTileRows>(rows - r, [&]<int kRows>() { run.template operator()<kRows, 1>(r, p, 1); });
  }
}

template <class Sums>
void multiply_by_int8(const std::byte* panels, int64_t count, const QuantizedLayout& layout,
                      const std::byte* a, int64_t a_pitch, int64_t rows, float* sums) {
  const auto multiply = layout.block == 16   ? multiply_panels<Int8Tile<Sums, 2, true>>
                        : layout.block == 32 ? multiply_panels<Int8Tile<Sums, 4, true>>
                                             : multiply_panels<Int8Tile<Sums, 4, false>>;
  multiply(panels, count, layout, a, a_pitch, rows, sums);
}

template <class Math>
constexpr QuantizedProduct dot_product() {
  if constexpr (Math::kAvailable) return {stage_int8, multiply_by_int8<NibbleDots<Math>>};
  return {};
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
          const Floats code = decode<kCode>(word, i, layout);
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

SARDONYX_EXPORT_LOOPS(QuantizedLoops, {kWidth,
                                       {kFloatProduct<Code::Nibble>, kFloatProduct<Code::Byte>,
                                        kFloatProduct<Code::Float8>, kFloatProduct<Code::Level>},
                                       {stage_int8, multiply_by_int8<NibblePairs>},
                                       dot_product<ByteDotMath>(),
                                       dot_product<SignedByteDotMath>(),
                                       {dequantize<Code::Nibble>, dequantize<Code::Byte>,
                                        dequantize<Code::Float8>, dequantize<Code::Level>}})
