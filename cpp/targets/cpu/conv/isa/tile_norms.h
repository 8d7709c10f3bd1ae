// The norms of a Winograd tile and of its cores, which its input transform gathers on the way.
#pragma once

#include "targets/cpu/conv/isa/winograd_guard.h"
#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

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
    Floats sizes = abs(pixels[0]), squares = pixels[0] * pixels[0];
    SARDONYX_UNROLLED for (int i = 1; i < kPixels; ++i) {
      sizes += abs(pixels[i]);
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
    return !any(~(room * abs(room) > needed));
  }

 private:
  // Inputs whose squares underflow count as if they were this large, and so fail.
  static constexpr float kFloor = 0x1p-100f;

  Floats sizes_[kCores];
  Floats squares_[kCores];
  Floats tile_squares_;
};

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
