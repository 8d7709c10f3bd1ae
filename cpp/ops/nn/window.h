// The attributes that convolutions and pools share: where a kernel lands on the spatial axes.
#pragma once

#include "ops/nn/operands.h"

namespace sardonyx::ops {

enum class AutoPad : uint8_t { NotSet, SameUpper, SameLower, Valid };
AutoPad auto_pad(const Node& node);

struct Window {
  Shape kernel;
  Sliding sliding;
  Dims pads_after;  // as declared: with ceil_mode, the last window may reach past them

  int64_t extent(size_t axis) const { return (kernel[axis] - 1) * sliding.dilations[axis] + 1; }
};

// From strides, dilations, pads, auto_pad and ceil_mode, for an image with these spatial extents. An axis on
// which no window fits has no positions.
Window read_window(const Node& node, const Dims& image, Shape kernel);
// The spatial extents of weights[M, C, kernel...], which must agree with kernel_shape if that is given.
Shape kernel_of(const Node& node, Value weights);
// The window of a convolution, once its operands have been checked against each other.
Window convolution_window(const Node& node, Value x, Value weights, int64_t groups);

// AveragePool of x with the node's attributes, in compute_type.
Value window_means(const Node& node, Value x);

}  // namespace sardonyx::ops
