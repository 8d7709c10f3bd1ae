// Operators that pick elements by their values.
#include "ir/fused/nonzero.h"
#include "ir/layout.h"
#include "ops/host/unique.h"
#include "ops/vendor.h"

namespace sardonyx::ops {
namespace {

// Something real that is nonzero wherever `x` is neither 0 nor the empty string.
Value truth(Value x) {
  if (is_real(x.dtype())) return x;
  if (x.dtype() == DType::String) return ~equal(x, 0);
  const Value parts = cast(components(x), DType::Bool);
  return select(parts, -1, 0) | select(parts, -1, 1);
}

// [count, rank]. A scalar has no coordinates, but its row is there if it is nonzero.
Value coordinates(const Node& node, Value x, DType dtype) {
  const Value tested = truth(x.rank() == 0 ? unsqueeze(x, 0) : x);
  const Dim count = node.read_dim(count_nonzero(tested));
  return x.rank() == 0 ? full({count, 0}, 0, dtype) : nonzero(tested, count, dtype);
}

Results non_zero(Node& node) { return swap_axes(coordinates(node, node.input(0), DType::Int64), 0, 1); }

Results arg_where(Node& node) {
  const Value x = node.input(0);
  const DType dtype = node.dtype("dtype", DType::Int64);
  require(dtype == DType::Int64 || dtype == DType::Int32, "dtype must be int32 or int64, got ", dtype);
  for (const Dim extent : x.shape()) {
    require(dtype == DType::Int64 || extent - 1 <= INT32_MAX, "int32 cannot hold the coordinates of ", x);
  }
  return coordinates(node, x, dtype);
}

// Compress and Unique work on the flattened input when no axis is given.
std::pair<Value, int> input_and_axis(const Node& node) {
  const Value x = node.input(0);
  if (node.has("axis")) return {x, x.axis(node.integer("axis"))};
  return {reshape(x, {x.size()}), 0};
}

Results compress(Node& node) {
  const Value condition = node.input(1);
  require(condition.rank() == 1, "condition must have one axis, got ", condition);
  const Value chosen = squeeze(coordinates(node, condition, DType::Int64), 1);
  const auto [x, axis] = input_and_axis(node);
  return take(x, chosen, axis);
}

// The order is free when `sorted` is 0, so the sorted one serves.
Results top_k_op(Node& node) {
  const Value x = node.input(0);
  const int axis = x.axis(node.integer("axis", -1));
  const Dim k = node.version() < 10 ? Dim(node.integer("k")) : node.read_dim(node.input(1));
  require(k >= 0 && k <= x.dim(axis), "k must be in [0, ", x.dim(axis), "] for axis ", axis, " of ", x,
          ", got ", k);
  node.flag("sorted");
  const auto [values, positions] = top_k(x, axis, k, node.flag("largest", true));
  return {values, positions};
}

Results unique(Node& node) {
  const auto [x, axis] = input_and_axis(node);
  const bool sorted = node.flag("sorted", true);
  const Values groups = node.step("Unique", {move_axis(x, axis, 0)}, [sorted](auto inputs, Run& run) {
    Groups found = group_rows(run.to_host(inputs[0].tensor()), sorted);
    return std::vector<Object>{found.first_rows, found.group_of_row, found.sizes};
  });
  return {take(x, groups[0], axis), groups[0], groups[1], groups[2]};
}

const Family kSelectionFamily("", {
                                      {"Compress", compress},
                                      {"NonZero", non_zero, kAllInputs},
                                      {"TopK", top_k_op},
                                      {"Unique", unique, kAllInputs},
                                  });
const VendorFamily kPrivateFamily("sardonyx", {{"ArgWhere", arg_where, {{"dtype", kInt}}, kAllInputs}});

}  // namespace
}  // namespace sardonyx::ops
