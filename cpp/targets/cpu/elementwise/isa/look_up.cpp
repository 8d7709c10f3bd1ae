#include "targets/cpu/elementwise/isa/look_up.h"

#include "targets/cpu/machine/shuffles.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

using Bytes = Vector<uint8_t>;

#if defined(SARDONYX_BUILD_AVX512)
// A permutation picks among 64 pairs of entries, for the even bytes and then for the odd ones.
class Table {
 public:
  explicit Table(const uint8_t* entries) { __builtin_memcpy(pairs_, entries, kByteValues); }

  SARDONYX_VECTOR_INLINE Bytes operator[](Bytes x) const {
    const Words both = bit_cast<Words>(x);
    const auto even = pick(both >> 1, bit_cast<Shorts>(both << 8)),
               odd = pick(both >> 9, bit_cast<Shorts>(both));
    const auto merged = [](Words low, Words high) {
      return _mm512_mask_blend_epi8(~0ull / 3 * 2, raw(low), raw(high));
    };
    return (x & 1) != 0 ? bit_cast<Bytes>(merged(even >> 8, odd)) : bit_cast<Bytes>(merged(even, odd << 8));
  }

 private:
  using Words = Vector<uint16_t>;

  SARDONYX_VECTOR_INLINE Words pick(Words index, Shorts upper) const {
    const auto half = [&](int i) {
      return bit_cast<Words>(_mm512_permutex2var_epi16(pairs_[i], raw(index), pairs_[i + 1]));
    };
    return upper < 0 ? half(2) : half(0);
  }

  __m512i pairs_[kByteValues / kVectorBytes];
};
#elif defined(SARDONYX_BUILD_AVX2)
// A shuffle looks among 16 entries, and gives zero for a negative index. So an index that falls by 16 at a
// time meets every piece up to its own, and the differences between those add up to its entry.
class Table {
 public:
  explicit Table(const uint8_t* entries) {
    const auto piece = [&](int64_t i) { return entries + 16 * i; };
    for (int i = 0; i < 2 * kPieces; ++i) {
      differences_[i] = load_pieces<uint8_t, kVectorBytes>(piece, i, 0);
      if (i % kPieces > 0) differences_[i] ^= load_pieces<uint8_t, kVectorBytes>(piece, i - 1, 0);
    }
  }

  SARDONYX_VECTOR_INLINE Bytes operator[](Bytes x) const {
    Bytes index = x & 127, low{}, high{};
    SARDONYX_UNROLLED for (int i = 0; i < kPieces; ++i, index -= 16) {
      low ^= pick(differences_[i], index);
      high ^= pick(differences_[kPieces + i], index);
    }
    return bit_cast<Vector<int8_t>>(x) < 0 ? high : low;
  }

 private:
  static constexpr int kPieces = kByteValues / 2 / 16;  // in each half

  SARDONYX_VECTOR_INLINE static Bytes pick(Bytes piece, Bytes index) {
    return bit_cast<Bytes>(SARDONYX_X86(shuffle_epi8)(raw(piece), raw(index)));
  }

  Bytes differences_[2 * kPieces];
};
#else
struct Table {
  const uint8_t* entries;

  SARDONYX_VECTOR_INLINE Bytes operator[](Bytes x) const {
#ifdef __aarch64__
    Bytes y{};
    SARDONYX_UNROLLED for (int first = 0; first < kByteValues; first += 64, x -= 64) y =
        vqtbx4q_u8(y, vld1q_u8_x4(entries + first), x);
    return y;
#else
    SARDONYX_UNROLLED for (int i = 0; i < kVectorBytes; ++i) x[i] = entries[x[i]];
    return x;
#endif
  }
};
#endif

void look_up(const uint8_t* entries, const uint8_t* from, int64_t from_pitch, uint8_t* to, int64_t to_pitch,
             int64_t rows, int64_t columns) {
  const Table table{entries};
  for (; rows > 0; --rows, from += from_pitch, to += to_pitch) {
    if (columns < kVectorBytes) {
      if (kHasMasks) {
        store_first(to, table[load_first(from, columns)], columns);
        continue;
      }
      for (int64_t i = 0; i < columns; ++i) to[i] = entries[from[i]];
      continue;
    }
    const Bytes last = load(from + columns - kVectorBytes);
    for (int64_t i = 0; i < columns - kVectorBytes; i += kVectorBytes) store(to + i, table[load(from + i)]);
    store(to + columns - kVectorBytes, table[last]);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(LookUpLoops, {look_up})
