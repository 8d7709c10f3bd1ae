// Neighbouring threads that share a row: any power of two of them, from one to the whole block.
#pragma once

#include "targets/cuda/kernels/folds.cuh"

namespace sardonyx::cuda::kernels {

constexpr unsigned kAllLanes = 0xffffffff;

// A shuffle of a value of any size. `move` shuffles 32 bits.
template <class T, class Move>
T shuffled(T value, Move move) {
  struct Words {
    unsigned words[sizeof(T) / 4];
  };
  auto split = reinterpret<Words>(value);
#pragma unroll
  for (unsigned& word : split.words) word = move(word);
  return reinterpret<T>(split);
}

// Among `size` neighbouring lanes, which all get the same result. Every lane of the warp must call it.
template <class F, class State>
State fold_lanes(State state, int size) {
  for (int distance = 1; distance < size; distance *= 2) {
    const State other =
        shuffled(state, [=](unsigned word) { return __shfl_xor_sync(kAllLanes, word, distance); });
    state = threadIdx.x & distance ? F::combine(other, state) : F::combine(state, other);
  }
  return state;
}

// Every thread of the block must call fold() and scan() together.
struct Group {
  int size;
  int member;
  int slot;  // which of the block's groups it is

  explicit Group(Word shift)
      : size(1 << shift), member(threadIdx.x & (size - 1)), slot(threadIdx.x >> shift) {}

  template <class F, class State>
  State fold(State state, State (&of_warps)[kWarps]) const {
    state = fold_lanes<F>(state, smaller(size, kWarpSize));
    if (size <= kWarpSize) return state;
    publish(state, of_warps);
    state = of_warps[first_warp()];
    for (int warp = 1; warp < size / kWarpSize; ++warp)
      state = F::combine(state, of_warps[first_warp() + warp]);
    return state;
  }

  // Gives `carry` combined with the values of the earlier members, and then adds every member's to `carry`.
  template <class F, class T>
  T scan(T value, T& carry, T (&of_warps)[kWarps]) const {
    const int lanes = smaller(size, kWarpSize), lane = member % kWarpSize;
    const auto from_below = [](T x, int distance) {
      return shuffled(x, [=](unsigned word) { return __shfl_up_sync(kAllLanes, word, distance); });
    };
    for (int distance = 1; distance < lanes; distance *= 2) {
      const T below = from_below(value, distance);
      if (lane >= distance) value = F::combine(below, value);
    }
    const T earlier_lanes = from_below(value, 1);
    T before = carry;
    if (size <= kWarpSize) {
      const int last = (threadIdx.x | (lanes - 1)) % kWarpSize;
      carry = F::combine(carry,
                         shuffled(value, [=](unsigned word) { return __shfl_sync(kAllLanes, word, last); }));
    } else {
      publish(value, of_warps);
      for (int warp = 0; warp < size / kWarpSize; ++warp) {
        if (warp == member / kWarpSize) before = carry;
        carry = F::combine(carry, of_warps[first_warp() + warp]);
      }
    }
    return lane == 0 ? before : F::combine(before, earlier_lanes);
  }

 private:
  int first_warp() const { return slot * size / kWarpSize; }

  // Shows the state of each warp's last lane to the block, once the previous ones have been read.
  template <class State>
  static void publish(State state, State (&of_warps)[kWarps]) {
    __syncthreads();
    if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = state;
    __syncthreads();
  }
};

// How rows are dealt out: a block takes one stretch of as many rows as it has groups.
struct Rows {
  Word count;
  Word length;
  Word group_shift;
  Word stretch;
  Extent stretches;  // per row

  template <class Index>
  struct Share {
    Index first_slot;  // of the block, counted through the grid
    Index stretch, begin, end;
  };

  template <class Index>
  Share<Index> share() const {
    Index block = blockIdx.x;
    const Index which = stretches.peel(block), begin = which * Index(stretch);
    return {block * (kThreads >> group_shift), which, begin, smaller(begin + Index(stretch), Index(length))};
  }
};

}  // namespace sardonyx::cuda::kernels
