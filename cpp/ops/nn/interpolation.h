// Interpolation kernels, as the taps that Resample takes.
#pragma once

#include "ir/fused/resample.h"
#include "ops/nn/operands.h"

namespace sardonyx::ops {

enum class Interpolation : uint8_t { Nearest, Linear, Cubic };

struct Filter {
  Interpolation mode = Interpolation::Linear;  // not Nearest
  double cubic_coefficient = -0.75;

  int radius() const { return mode == Interpolation::Cubic ? 2 : 1; }
  Value weight(Value distance) const;
};

// The 2 * reach whole positions around each coordinate, along a new last axis and in the coordinates' dtype.
Value neighbours(Value coordinates, Dim reach);
Taps taps_around(Value coordinates, const Filter& filter);

// x[N, C, spatial...], to be read at this many places. With adjacent channels a tap is one run of memory,
// which repays a copy once the places outnumber the pixels.
Value arranged_for_reads(Value x, double places);

// x as the float type in which it is interpolated.
Value interpolable(Value x);

}  // namespace sardonyx::ops
