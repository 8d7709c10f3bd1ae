// Softmax and Normalize: primitives over whole rows, which a target may decline.
#pragma once

#include "ir/graph.h"

namespace sardonyx::ir {

// Along the last axis of inputs[0], a float. Gives compute_type.
struct Softmax final : Primitive {
  bool logarithm = false;
  std::string_view name() const override { return "Softmax"; }
  std::string attributes() const override { return logarithm ? "log" : ""; }
  bool takes_epilogue() const override { return true; }
};

// (x - mean) / sqrt(mean((x - mean)^2) + epsilon) over the last `axes` axes of inputs[0], a float; without
// `center` the mean is taken as 0. Gives compute_type. Scale and bias arrive as the epilogue.
struct Normalize final : Primitive {
  int axes = 1;
  bool center = true;
  double epsilon = 0;
  std::string_view name() const override { return "Normalize"; }
  std::string attributes() const override;
  bool takes_epilogue() const override { return true; }
};

// Each emits the primitive, or its decomposition where the target declines it.
Value softmax(Value x, int64_t axis, bool logarithm = false);
Value normalize(Value x, int64_t first_axis, double epsilon, bool center = true);

}  // namespace sardonyx::ir
