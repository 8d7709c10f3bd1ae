// Marks nonzero elements a vector at a time, and lists them a set bit at a time.
#include "targets/cpu/indexing/isa/nonzero.h"

#include "targets/cpu/elementwise/isa/math.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWordBits = 64;
constexpr uint64_t kTopBit = uint64_t{1} << (kWordBits - 1);
constexpr int kMaxAxes = 32;
constexpr int kPrefetchBytes = 2048;

template <class T>
int64_t mark(const void* elements, int64_t count, uint64_t significant, uint64_t* words) {
  const T* from = static_cast<const T*>(elements);
  const T wanted = static_cast<T>(significant);
  int64_t marked = 0;
  for (; count > 0; count -= kWordBits, from += kWordBits) {
    uint64_t word = 0;
    __builtin_prefetch(from + kPrefetchBytes / sizeof(T));
    if (count >= kWordBits) {
#pragma GCC unroll 8
      for (int i = 0; i < kWordBits; i += kLanes<T>) word |= lane_bits((load(from + i) & wanted) == 0) << i;
      word = ~word;
    } else {
      for (int i = 0; i < count; ++i) word |= uint64_t{(load_as<T>(from + i) & wanted) != 0} << i;
    }
    *words++ = word;
    marked += __builtin_popcountll(word);
  }
  return marked;
}

// kRank is 0 for any rank.
template <class Index, int kRank>
void list_with_rank(const Bitmap& bitmap, int64_t count, Index* to) {
  const int rank = kRank ? kRank : bitmap.rank;
  const int64_t* shape = bitmap.shape;
  const int64_t row_length = shape[rank - 1];
  int64_t outer[kRank ? kRank : kMaxAxes] = {};
  int64_t row_start = 0;
  const uint64_t* words = bitmap.words;
  int64_t first = bitmap.first;
  if constexpr (kRank == 1) {
    // A branch for each bit is mispredicted once a word, so indices are written in groups. What a group
    // writes in excess, the next word overwrites.
    for (; count >= kWordBits; first += kWordBits) {
      uint64_t word = *words++;
      const int found = __builtin_popcountll(word);
      int written = 0;
      do {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i, word &= word - 1) {
          to[written++] = static_cast<Index>(first + __builtin_ctzll(word | kTopBit));
        }
      } while (written < found);
      to += found;
      count -= found;
    }
  }
  for (; count > 0; first += kWordBits) {
    for (uint64_t word = *words++; word != 0 && count > 0; word &= word - 1, --count, to += rank) {
      int64_t column = first + __builtin_ctzll(word) - row_start;
      if (rank > 1 && column >= row_length) {
        int64_t carry = column < 2 * row_length ? 1 : column / row_length;
        row_start += carry * row_length;
        column -= carry * row_length;
#pragma GCC unroll 3
        for (int axis = rank - 2; axis >= 0; --axis) {
          outer[axis] += carry;
          carry = outer[axis] < shape[axis] ? 0 : outer[axis] / shape[axis];
          outer[axis] -= carry * shape[axis];
        }
      }
#pragma GCC unroll 3
      for (int axis = 0; axis < rank - 1; ++axis) to[axis] = static_cast<Index>(outer[axis]);
      to[rank - 1] = static_cast<Index>(column);
    }
  }
}

template <class Index>
void list(const Bitmap& bitmap, int64_t count, void* coordinates) {
  Index* to = static_cast<Index*>(coordinates);
  switch (bitmap.rank) {
    case 1: return list_with_rank<Index, 1>(bitmap, count, to);
    case 2: return list_with_rank<Index, 2>(bitmap, count, to);
    case 3: return list_with_rank<Index, 3>(bitmap, count, to);
    default: return list_with_rank<Index, 0>(bitmap, count, to);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(NonZeroLoops, {{mark<uint8_t>, mark<uint16_t>, mark<uint32_t>, mark<uint64_t>},
                                     {list<int32_t>, list<int64_t>}})
