// Resample: weighted gathering, the core of every operator that interpolates. A target may decline it.
#pragma once

#include "ir/build.h"
#include "ir/graph.h"

namespace sardonyx::ir {

// inputs: data[s..., d1..dk], float32 or float64; then for each of the k axes, int64 positions[s..., taps]
// and weights[s..., taps] in the dtype of the data. outputs[0][s] is the Sum or Max, over every choice of one
// tap per axis, of weight1 * ... * weightk * data[s, position1, ..., positionk]. A tap whose position is
// outside [0, d) takes no part, and with none the result is 0 or -inf. NaN wins in Max. Where the weights
// multiply to zero the term is 0, even if the data is not finite: a filter does not reach that far.
struct Resample final : Primitive {
  Reduction op = Reduction::Sum;
  std::string_view name() const override { return "Resample"; }
  std::string attributes() const override { return op == Reduction::Max ? "max" : ""; }
};

// The taps along one axis. All but their last axes broadcast with s.
struct Taps {
  Value positions;  // any real dtype, holding whole numbers
  Value weights;
};

// Of floats; gives compute_type. Emits the primitive, or its decomposition where the target declines it.
Value resample(Value data, const std::vector<Taps>& axes, Reduction op = Reduction::Sum);

}  // namespace sardonyx::ir
