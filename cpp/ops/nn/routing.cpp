#include "ops/nn/routing.h"

namespace sardonyx::ops {
namespace {

Value scatter_into_zeros(Dim count, Value positions, Value updates, Reduction op) {
  return scatter(
      zeros({count}, DType::Int64), [](Value x) { return x; }, {positions}, updates, op);
}

}  // namespace

Routing::Routing(const Node& node, Value choices, int64_t groups) : choices_(cast(choices, DType::Int64)) {
  const Value all = flatten(choices_, 0, 1);
  const Value tally = scatter_into_zeros(groups, all, full(all.shape(), 1, DType::Int64), Reduction::Sum);
  sizes_ = node.read_dims(concat({tally, reduce(Reduction::Min, all, {0}, /*keep_axes=*/true)}, 0));
  if (sizes_.back() < 0)
    fail(ErrorKind::Input, "group_indices must be from 0 to ", groups - 1, ", got ", sizes_.back());
  sizes_.pop_back();
  order_ = top_k(all, 0, all.dim(0), /*largest=*/false).second;
}

Value Routing::dispatch(Value input) const { return take(input, order_ / choices_.dim(1), 0); }

Value Routing::chosen(Value table) const { return take(table, take(flatten(choices_, 0, 1), order_, 0), 0); }

Value Routing::by_group(Value rows, const std::function<Value(Value, int64_t)>& function) const {
  Values parts;
  Dim start = 0;
  for (const Dim size : sizes_) {
    parts.push_back(function(slice(rows, 0, start, size), std::ssize(parts)));
    start = start + size;
  }
  // As many rows as went in, and not a sum of the sizes, so that a new choice resizes only the products.
  return slice(concat(parts, 0), 0, 0, order_.dim(0));
}

Value Routing::collect(Value rows) const {
  const Dim count = order_.dim(0);
  const Value places = scatter_into_zeros(count, order_, arange(count), Reduction::Replace);
  return unflatten(take(rows, places, 0), 0, choices_.shape());
}

}  // namespace sardonyx::ops
