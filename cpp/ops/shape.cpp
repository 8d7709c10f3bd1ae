// Operators that read or change a shape and move no element.
#include <algorithm>

#include "ops/node.h"

namespace sardonyx::ops {
namespace {

Results identity(Node& node) { return node.input(0); }

Results shape(Node& node) {
  const Dims& dims = node.input(0).shape();
  const int64_t rank = std::ssize(dims);
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(node.integer("start", 0));
  const int64_t end = std::max(start, bound(node.integer("end", rank)));
  return from_dims(Dims(dims.begin() + start, dims.begin() + end));
}

Results size(Node& node) { return scalar(node.input(0).size()); }

Results reshape_op(Node& node) {
  const Value x = node.input(0);
  const std::optional<Dims> asked = node.dims_input_or_attribute(1, "shape");
  if (!asked) fail(ErrorKind::Model, "the shape is missing");
  const bool zero_copies = !node.flag("allowzero");
  Dims dims = *asked;
  Dim* inferred = nullptr;
  for (int axis = 0; axis < std::ssize(dims); ++axis) {
    Dim& extent = dims[axis];
    if (axis < x.rank() && same(extent, x.dim(axis))) continue;
    if (extent < 0) {
      require(extent == -1 && !inferred, "a shape may have one -1 and no other negative extent, got ",
              *asked);
      inferred = &extent;
      extent = 1;
    } else if (zero_copies && extent == 0) {
      require(axis < x.rank(), "the 0 in shape ", *asked, " copies axis ", axis, ", which ", x, " lacks");
      extent = x.dim(axis);
    }
  }
  if (inferred) {
    const Dim others = product(dims);
    *inferred = others == 0 ? Dim(0) : x.size() / others;
    if (others == 0) {
      // An empty batch: the axes that stay empty drop out, and the rest still say what -1 is.
      Dim present = 1, wanted = 1;
      for (const Dim extent : x.shape()) present = present * max(extent, 1);
      for (const Dim extent : dims) wanted = wanted * max(extent, 1);
      require(zero_copies && present % wanted == 0, "cannot infer the -1 of shape ", *asked, " from ", x);
      *inferred = present / wanted;
    }
  }
  require(product(dims) == x.size(), "cannot reshape ", x, " to ", *asked);
  return reshape(x, dims);
}

Results flatten_op(Node& node) {
  const Value x = node.input(0);
  const int64_t axis = node.integer("axis", 1);
  require(axis >= -x.rank() && axis <= x.rank(), "axis must be in [", -x.rank(), ", ", x.rank(), "], got ",
          axis);
  const size_t split = axis < 0 ? axis + x.rank() : axis;
  const std::span<const Dim> dims = x.shape();
  return reshape(x, {product(dims.first(split)), product(dims.subspan(split))});
}

std::vector<int> sorted_axes(const Dims& axes, int rank) {
  std::vector<int> sorted = normalize_axes(pin(axes), rank);
  std::sort(sorted.begin(), sorted.end());
  return sorted;
}

Results squeeze_op(Node& node) {
  Value x = node.input(0);
  const std::optional<Dims> given = node.dims_input_or_attribute(1, "axes");
  if (!given || (given->empty() && node.version() < 13)) {
    for (int axis = x.rank(); axis-- > 0;) {
      if (x.dim(axis) == 1) x = squeeze(x, axis);
    }
    return x;
  }
  const std::vector<int> axes = sorted_axes(*given, x.rank());
  for (const int axis : axes) require(x.dim(axis) == 1, "axis ", axis, " must have extent 1, got ", x);
  for (size_t i = axes.size(); i-- > 0;) x = squeeze(x, axes[i]);
  return x;
}

Results unsqueeze_op(Node& node) {
  Value x = node.input(0);
  const std::optional<Dims> axes = node.dims_input_or_attribute(1, "axes");
  if (!axes) fail(ErrorKind::Model, "the axes are missing");
  for (const int axis : sorted_axes(*axes, x.rank() + std::ssize(*axes))) x = unsqueeze(x, axis);
  return x;
}

Results transpose_op(Node& node) {
  const Value x = node.input(0);
  Axes permutation = node.integers("perm");
  if (permutation.empty()) {
    for (int axis = x.rank(); axis-- > 0;) permutation.push_back(axis);
  }
  require(std::ssize(permutation) == x.rank(), "perm must list each axis of ", x, ", got ", permutation);
  return transpose(x, permutation);
}

Results expand(Node& node) {
  const Value x = node.input(0);
  const Dims dims = node.read_dims(node.input(1));
  for (const Dim extent : dims) require(extent >= 0, "extents must not be negative, got shape ", dims);
  return broadcast_to(x, broadcast_shapes(x.shape(), dims));
}

const Family kShapeFamily("", {
                                  {"Expand", expand},
                                  {"Flatten", flatten_op},
                                  {"Identity", identity, kAllInputs},
                                  {"Reshape", reshape_op},
                                  {"Shape", shape, kAllInputs},
                                  {"Size", size, kAllInputs},
                                  {"Squeeze", squeeze_op},
                                  {"Transpose", transpose_op},
                                  {"Unsqueeze", unsqueeze_op},
                              });

}  // namespace
}  // namespace sardonyx::ops
