// The primitives that every target implements: the contract between lowerings and kernels.
//
// Inputs may have any strides, zero and negative ones too, and any extent may be zero. A primitive that
// accumulates widens its inputs to compute_type, and that is the dtype of its result: rounding to a narrow
// type is a Cast in the epilogue.
#pragma once

#include <functional>

#include "ir/build.h"
#include "ir/graph.h"

namespace sardonyx::ir {

// No inputs. outputs[0] is Node::program of Node::operands.
struct Map final : Primitive {
  std::string_view name() const override { return "Map"; }
};

// Copies each inputs[i], in order, to outputs[i]. Those are strided views of one storage, and cover it.
struct Copy final : Primitive {
  std::string_view name() const override { return "Copy"; }
};

// Reduces the last `axes` axes of inputs[0]. An empty reduction gives the identity of the input's dtype (for
// Max its lowest value or -inf; for Mean NaN, or 0 on integers). NaN wins in Max, Min, ArgMax and ArgMin.
// The Arg forms reduce one axis, which is not empty, and give int64.
struct Reduce final : Primitive {
  Reduction op = Reduction::Sum;
  int axes = 0;
  bool last_of_ties = false;
  std::string_view name() const override { return "Reduce"; }
  std::string attributes() const override;
};

// The running Sum or Product along the last axis of inputs[0]; on floats, also LogSumExp. outputs[0] is dense
// but for that axis, which may lie further out.
struct Prefix final : Primitive {
  Reduction op = Reduction::Sum;
  bool exclusive = false;
  std::string_view name() const override { return "Prefix"; }
  std::string attributes() const override;
};

// inputs: data[s..., d1..dk], then k int32 or int64 indices, each of shape s.
// outputs[0][s] = data[s, index1[s], ..., indexk[s]]. Along most of s, either the data or the indices are
// broadcast. A negative index counts from the end; one outside [-d, d) is an InputError.
struct Gather final : Primitive {
  std::string_view name() const override { return "Gather"; }
};

// inputs: initial, updates[s...], then k indices of shape s, as for Gather. outputs[0] starts as a copy of
// `initial`. outputs[1] is a view [s..., d1..dk] of the same storage, and for each s in row-major order
// outputs[1][s, index1[s], ...] is combined with updates[s], rounding to the dtype each time.
struct Scatter final : Primitive {
  Reduction op = Reduction::Replace;  // or Sum, Product, Max, Min
  std::string_view name() const override { return "Scatter"; }
  std::string attributes() const override;
};

// The first elements of each row (last axis) of inputs[0] in sorted order, and their int64 positions. The
// outputs' last extent says how many. Ties go to the lower position, and NaN is larger than any number.
struct TopK final : Primitive {
  bool largest = true;
  std::string_view name() const override { return "TopK"; }
  std::string attributes() const override;
};

// inputs: a[batch..., M, K], b[batch..., K, N], with one compute_type but perhaps different dtypes.
struct MatMul final : Primitive {
  std::string_view name() const override { return "MatMul"; }
  bool takes_epilogue() const override { return true; }
};

// Channels last. inputs: x[N, spatial..., C], weights[M, kernel..., C / groups], with dtypes as for MatMul.
// sizes: the zeros before each spatial axis; the output's extents imply those after it.
// outputs[0]: [N, positions..., M].
struct Conv final : Primitive {
  // A tap of fewer channels, as in a stem, is too short a loop, so a kernel may join the taps along a line.
  static constexpr int64_t kFewChannels = 16;

  Shape strides;
  Shape dilations;
  int64_t groups = 1;
  // The code that the padding of an input of bytes holds in place of zero. Only for a target that has
  // preferred_bytes.
  int padding = 0;
  // Set by a target's rewrite: it may compute otherwise than by the plain sum, if that is as accurate.
  bool allows_transforms = false;
  std::string_view name() const override { return "Conv"; }
  std::string attributes() const override;
  bool takes_epilogue() const override { return true; }
};

// Channels last. inputs: x[N, spatial..., C]. sizes: the padding before each spatial axis, which takes no
// part. Max and Sum are as in Reduce. ArgMax gives the row-major position, among the spatial axes, of the
// first maximum (-1 for a window with no element).
struct Pool final : Primitive {
  Reduction op = Reduction::Max;
  Shape kernel;
  Shape strides;
  Shape dilations;
  std::string_view name() const override { return "Pool"; }
  std::string attributes() const override;
  bool takes_epilogue() const override { return true; }
};

// Work that is not tensor algebra. The executor, not the target, runs it, on dense host tensors.
struct Host final : Primitive {
  std::string label;
  HostKernel function;
  // If positive, it may be called on ranges of the first axis, from threads that each get so many rows.
  int64_t row_grain = 0;
  std::string_view name() const override { return label; }
  bool is_pure() const override { return false; }
};

}  // namespace sardonyx::ir
