// The norms of a Winograd tile and of its cores, which its input transform gathers on the way.
#pragma once

#include "targets/cpu/conv/isa/winograd_guard.h"
#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

SARDONYX_VECTOR_INLINE Floats size_of_lanes(Floats x) {
  return bit_cast<Floats>(bit_cast<Ints>(x) & INT32_MAX);
}

// The sums of neighbouring lanes: a's, and then b's.
template <int... kLane>
SARDONYX_VECTOR_INLINE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (2 * kLane)...) + __builtin_shufflevector(a, b, (2 * kLane + 1)...);
}

// Lane i is the sum of vector i's lanes.
template <int kCount>
SARDONYX_VECTOR_INLINE Floats sum_each(const Floats (&vectors)[kCount]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<float>>();
  const auto at = [&](int i) { return vectors[i % kCount]; };
  Floats sums = add_neighbours(add_neighbours(at(0), at(1), kAll), add_neighbours(at(2), at(3), kAll), kAll);
  SARDONYX_UNROLLED for (int lanes = kLanes<float>; lanes > 4; lanes /= 2) sums =
      add_neighbours(sums, sums, kAll);
  return sums;
}

template <int kCores>
class TileNorms {
 public:
  SARDONYX_VECTOR_INLINE TileNorms() : tile_squares_(splat(kFloor)) {
    SARDONYX_UNROLLED for (int i = 0; i < kCores; ++i) {
      sizes_[i] = Floats{};
      squares_[i] = splat(kFloor);
    }
  }

  // Of one vector of channels. They are scaled after squaring, so that an input that is large enough to
  // overflow in the transforms makes the norm infinite.
  SARDONYX_VECTOR_INLINE void add_to_tile(Floats squares, Floats scales) {
    tile_squares_ = fma(squares, scales * scales, tile_squares_);
  }
  template <int kPixels>
  SARDONYX_VECTOR_INLINE void add_to_core(int core, const Floats (&pixels)[kPixels], Floats scales) {
    Floats sizes = size_of_lanes(pixels[0]), squares = pixels[0] * pixels[0];
    SARDONYX_UNROLLED for (int i = 1; i < kPixels; ++i) {
      sizes += size_of_lanes(pixels[i]);
      squares = fma(pixels[i], pixels[i], squares);
    }
    sizes_[core] = fma(sizes, scales, sizes_[core]);
    squares_[core] = fma(squares, scales * scales, squares_[core]);
  }

  // False if an input was not finite.
  SARDONYX_VECTOR_INLINE bool passes(const TileCheck& check) const {
    const Floats sizes = sum_each(sizes_), squares = sum_each(squares_);
    const Floats room = sizes - check.margin * __builtin_sqrtf(sum_lanes(tile_squares_));
    const Floats needed = squares * (check.holes * check.holes);
    return !any(~(room * size_of_lanes(room) > needed));
  }

 private:
  // Inputs whose squares underflow count as if they were this large, and so fail.
  static constexpr float kFloor = 0x1p-100f;

  Floats sizes_[kCores];
  Floats squares_[kCores];
  Floats tile_squares_;
};

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
