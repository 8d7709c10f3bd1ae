// One spatial axis of a convolution or a pool.
#pragma once

#include "targets/cpu/nest.h"

namespace sardonyx::cpu {

struct Range {
  int64_t begin;
  int64_t end;
  int64_t size() const { return end - begin; }
};

struct SlidingAxis {
  int64_t extent, pitch;  // of the input, in elements
  int64_t positions, taps, stride, dilation, pad;

  int64_t source(int64_t position, int64_t tap) const { return position * stride + tap * dilation - pad; }
  bool holds(int64_t place) const { return place >= 0 && place < extent; }
  // The taps of one window that fall inside the input.
  Range taps_at(int64_t position) const { return inside(source(position, 0), dilation, {0, taps}); }
  // The windows among `wanted` in which one tap does.
  Range positions_of(int64_t tap, Range wanted) const { return inside(source(0, tap), stride, wanted); }

 private:
  Range inside(int64_t first, int64_t step, Range range) const {
    const auto steps_to = [&](int64_t place) {
      return place <= first ? 0 : step == 1 ? place - first : divide_up(place - first, step);
    };
    const int64_t begin = std::clamp(steps_to(0), range.begin, range.end);
    return {begin, std::clamp(steps_to(extent), begin, range.end)};
  }
};

}  // namespace sardonyx::cpu
