// A stable sort of each row's positions by 64-bit keys, which keeps only the first few: TopK and Scatter.
//
// Tiles are sorted in shared memory, and then runs are merged in pairs. Runs are padded to one length.
#include "targets/cuda/kernels/lookup.cuh"

namespace sardonyx::cuda::kernels {

using Key = unsigned long long;
constexpr Key kLastKey = ~Key{0};

inline SortEntry padding() { return {kLastKey, Word(kLastKey >> 1)}; }
inline bool precedes(SortEntry a, SortEntry b) {
  return a.key < b.key || (a.key == b.key && a.position < b.position);
}

// A bitonic network, on as many tiles as fill the shared memory.
template <class Keys>
struct SortTiles {
  using Index = typename Keys::Index;
  struct Shared {
    SortEntry entries[kSortTile];
  };
  Keys keys;
  Word rows, length;
  Word tile_shift;
  Extent tiles;  // per row
  Word kept;     // of each tile
  SortEntry* runs;

  void run(Shared& shared) const {
    const int tile = 1 << tile_shift;
    const Index first_tile = Index(blockIdx.x) * (kSortTile / tile);
    const int used = smaller<Word>(kSortTile, (rows * tiles.size - first_tile) * tile);
    for (int slot = threadIdx.x; slot < used; slot += kThreads) {
      Index row = first_tile + (slot >> tile_shift);
      const Index position = tiles.peel(row) * tile + (slot & (tile - 1));
      shared.entries[slot] =
          position < length ? SortEntry{keys.at(row * Index(length) + position), position} : padding();
    }
    for (int size = 2; size <= tile; size *= 2) {
      for (int distance = size / 2; distance > 0; distance /= 2) {
        __syncthreads();
        for (int pair = threadIdx.x; pair < used / 2; pair += kThreads) {
          const int low = 2 * pair - (pair & (distance - 1));
          // A merge starts by comparing mirror images, so that every comparison is in one direction.
          const int high = low ^ (distance == size / 2 ? size - 1 : distance);
          const SortEntry a = shared.entries[low], b = shared.entries[high];
          if (precedes(b, a)) shared.entries[low] = b, shared.entries[high] = a;
        }
      }
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < used; slot += kThreads) {
      const int place = slot & (tile - 1);
      if (place < kept)
        writable_global(runs + (first_tile + (slot >> tile_shift)) * kept + place) = shared.entries[slot];
    }
  }
};

// Each entry finds its place by a binary search in the other run of its pair.
template <class Index>
struct MergeRuns {
  const SortEntry* from;  // [row, run, length]
  SortEntry* to;          // [row, pair, kept]
  Word count, runs, kept;
  Extent length, pairs;

  void run() const {
    Index row = global_thread<Index>();
    if (row >= Index(count)) return;
    const Index place = length.peel(row), side = row & 1;
    row >>= 1;
    const Index pair = pairs.peel(row);
    const auto entry = [&](Index run, Index at) {
      return run < runs ? global(from + (row * Index(runs) + run) * Index(length.size) + at) : padding();
    };
    const SortEntry own = entry(2 * pair + side, place);
    Index low = 0;
    for (Index high = length.size; low < high;) {
      const Index middle = (low + high) / 2;
      const SortEntry other = entry(2 * pair + 1 - side, middle);
      if (side ? !precedes(own, other) : precedes(other, own)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (place + low < kept)
      writable_global(to + (row * Index(pairs.size) + pair) * Index(kept) + place + low) = own;
  }
};

// Keys in the order of the elements, where NaN is the largest and the two zeros are equal.
template <class In>
struct Ranks {
  using Index = typename In::Index;
  using T = typename In::Result;
  In in;
  Word flip;  // all ones, to put the largest first

  Key at(Index position) const {
    constexpr Key kTop = Key{1} << 63;
    const T x = in.read(position).lanes[0];
    if constexpr (scalar_functions::kIsFloat<T>) {
      const Key bits = x == 0 ? 0 : reinterpret<Key>(double(x));
      return (x != x ? kLastKey : bits & kTop ? ~bits : bits | kTop) ^ flip;
    } else {
      return Key(x) ^ (scalar_functions::kIsSigned<T> ? kTop : 0) ^ flip;
    }
  }
};

template <class In>
struct TakeSorted {
  using Index = typename In::Index;
  In in;
  const SortEntry* sorted;
  typename In::Result* values;
  Word* positions;
  Word count, length;
  Extent kept;

  void run() const {
    const Index at = global_thread<Index>();
    if (at >= Index(count)) return;
    Index row = at;
    kept.peel(row);
    const Word position = global(sorted + at).position;
    writable_global(positions + at) = position;
    writable_global(values + at) = in.read(row * Index(length) + Index(position)).lanes[0];
  }
};

// Keys that are the offsets of a Scatter's destinations. The tensors are the indices and the destination.
constexpr Key kZeroOffset = Key{1} << 62;
template <class Tensors, class Indices>
struct Destinations {
  using Index = typename Tensors::Index;
  Tensors tensors;
  Indices indices;

  Key at(Index position) const {
    auto cursor = tensors.at(position);
    return indices.apply(cursor) ? kZeroOffset + cursor.offsets[Tensors::kCount - 1] : kLastKey;
  }
};

// One thread applies all the updates of one element, in their order, so no result depends on timing. The
// tensors are the updates and the destination, as [sorted position, slice]. Op is Load to replace.
template <ScalarOp Op, DType D, class Tensors>
struct ApplyUpdates {
  using Index = typename Tensors::Index;
  using T = Stored<D>;
  Tensors tensors;
  const SortEntry* sorted;
  Word count;
  Extent slice;

  void run() const {
    Index at = global_thread<Index>() * Tensors::kLanes;
    const Index within = slice.peel(at);
    if (at >= Index(count)) return;
    const Key key = global(sorted + at).key;
    const auto has_key = [&](Index other) {
      return other >= 0 && other < Index(count) && global(sorted + other).key == key;
    };
    // The last of equal keys replaces; the first of them combines.
    if (key == kLastKey || has_key(Op == ScalarOp::Load ? at + 1 : at - 1)) return;

    const auto update = [&](Index entry) {
      return tensors.at(Index(global(sorted + entry).position) * Index(slice.size) + within)
          .template load<0, T>();
    };
    auto destination = tensors.at(within);
    destination.offsets[1] += Index(key - kZeroOffset);
    if constexpr (Op == ScalarOp::Load) {
      destination.store(update(at));
    } else {
      auto totals = destination.template load<1, T>();
      for (; has_key(at); ++at) {
        const auto terms = update(at);
#pragma unroll
        for (int lane = 0; lane < Tensors::kLanes; ++lane) {
          totals.lanes[lane] = compute<Op, D, D>(totals.lanes[lane], terms.lanes[lane]);
        }
      }
      destination.store(totals);
    }
  }
};

}  // namespace sardonyx::cuda::kernels
