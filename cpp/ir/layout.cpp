#include "ir/layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ir/builder.h"
#include "ir/primitives.h"

namespace sardonyx::ir {
namespace {

bool all_static(const Dims& dims) {
  return std::all_of(dims.begin(), dims.end(), [](Dim dim) { return dim.is_static(); });
}

bool is_nowhere_broadcast(Value x) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.strides()[axis].is(0) && !x.dim(axis).is(1)) return false;
  }
  return x.storage().kind != Storage::Kind::Index;
}

}  // namespace

Dims row_major_strides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Value strided(Value x, Dims shape, Dims strides, Dim offset) {
  require(x.kind() == ObjectKind::Tensor, "expected a tensor, got ", x);
  // Most broadcasts change nothing, and the graph keeps every view until it is compacted.
  const auto is_identical = [](Dim a, Dim b) { return a.hint() == b.hint() && a.formula() == b.formula(); };
  if (std::ranges::equal(shape, x.shape(), is_identical) &&
      std::ranges::equal(strides, x.strides(), is_identical) && is_identical(offset, x.offset()))
    return x;
  return Builder::current().graph().add_view(
      {&x.storage(), x.dtype(), std::move(shape), std::move(strides), offset});
}

bool is_static(Value x) { return all_static(x.shape()) && all_static(x.strides()) && x.offset().is_static(); }

bool is_dense(Value x) {
  Dim expected = 1;
  for (int axis = x.rank(); axis-- > 0;) {
    if (!same(x.dim(axis), 1) && !same(x.strides()[axis], expected)) return false;
    expected = expected * x.dim(axis);
  }
  return true;
}

bool is_whole(Value x) {
  const Storage& storage = x.storage();
  return storage.kind != Storage::Kind::Index && same(x.offset(), 0) && is_dense(x) &&
         same(x.size() * size_of(x.dtype()), product(storage.shape) * size_of(storage.dtype));
}

bool is_broadcast(Value x, int axis) { return x.dim(axis).is(1) || x.strides()[axis].is(0); }

Value unbroadcast(Value x) {
  Dims shape = x.shape();
  // An empty storage has zero strides too, but no element to keep.
  if (x.size() == 0) return x;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (is_broadcast(x, axis)) shape[axis] = 1;
  }
  return strided(x, std::move(shape), x.strides(), x.offset());
}

Value copy(Value x) {
  Builder& builder = Builder::current();
  if (x.storage().kind != Storage::Kind::Index)
    return builder.emit(std::make_shared<Copy>(), {x}, x.dtype(), x.shape());
  return builder.emit({.primitive = std::make_shared<Map>(),
                       .outputs = {builder.result(x.dtype(), x.shape())},
                       .program = {{ScalarOp::Load, x.dtype()}},
                       .operands = {x}});
}

Value components(Value x) {
  View view{&x.storage(), compute_type(x.dtype()), x.shape(), x.strides(), x.offset() * 2};
  for (Dim& stride : view.strides) stride = stride * 2;
  view.shape.emplace_back(2);
  view.strides.emplace_back(1);
  return Builder::current().graph().add_view(std::move(view));
}

Value in_memory(Value x) {
  return x.storage().kind == Storage::Kind::Index ? broadcast_to(copy(unbroadcast(x)), x.shape()) : x;
}

Axes memory_order(const Values& values) {
  Axes order(values.at(0).rank());
  std::iota(order.begin(), order.end(), 0);
  const auto leader = std::find_if(values.begin(), values.end(), is_nowhere_broadcast);
  if (leader == values.end() || leader->size().typical() == 0 || !Builder::current().follows_layout())
    return order;

  // Axes that are always 1 have no place in memory, and stay where they are.
  Axes slots;
  std::copy_if(order.begin(), order.end(), std::back_inserter(slots),
               [&](int64_t a) { return !leader->dim(a).is(1); });
  Axes sorted = slots;
  // Strides tie when a guard has fixed the inner of two axes at 1.
  std::vector<std::pair<double, bool>> outerness;
  for (int axis = 0; axis < leader->rank(); ++axis)
    outerness.emplace_back(std::abs(leader->strides()[axis].typical()), leader->dim(axis).typical() != 1);
  std::ranges::stable_sort(sorted, [&](int64_t a, int64_t b) { return outerness[a] > outerness[b]; });
  for (size_t i = 0; i < slots.size(); ++i) order[slots[i]] = sorted[i];
  return order;
}

Axes inverse(const Axes& permutation) {
  Axes inverted(permutation.size());
  for (size_t i = 0; i < permutation.size(); ++i) inverted[permutation[i]] = static_cast<int64_t>(i);
  return inverted;
}

Value view_through(Value view, Value contents) {
  if (view.dtype() != view.storage().dtype) return {};
  if (is_dense(contents))
    return strided(contents, view.shape(), view.strides(), contents.offset() + view.offset());
  if (is_whole(view)) return try_reshape(contents, view.shape());

  // Each axis of the view must be a whole axis of the storage, or step through part of a static one. Along
  // the static axes at the end, it may start anywhere and step backwards.
  const Dims& extents = view.storage().shape;
  const Dims steps = row_major_strides(extents);
  Shape lowest(extents.size(), 0), highest = lowest;
  Dim offset = contents.offset();
  if (!view.offset().is_static() || view.offset().hint() < 0) return {};
  for (int64_t rest = view.offset().hint(), home = std::ssize(extents) - 1; rest > 0;
       rest /= extents[home--].hint()) {
    if (home < 0 || !extents[home].is_static() || extents[home].hint() == 0) return {};
    lowest[home] = highest[home] = rest % extents[home].hint();
    offset = offset + contents.strides()[home] * lowest[home];
  }
  Dims strides(view.rank(), 0);
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (is_broadcast(view, axis)) continue;
    const Dim extent = view.dim(axis);
    const Dim stride = view.strides()[axis];
    const auto claim = [&](size_t home) {
      if (highest[home] == 0 && same(stride, steps[home]) && same(extent, extents[home])) {
        highest[home] = kMaxElements;
        strides[axis] = contents.strides()[home];
        return true;
      }
      if (!extent.is_static() || !extents[home].is_static() || steps[home].hint() <= 0) return false;
      const int64_t times = stride.hint() / steps[home].hint();
      int64_t& bound = times < 0 ? lowest[home] : highest[home];
      const int64_t farthest = bound + times * std::max<int64_t>(extent.hint() - 1, 0);
      if (times == 0 || farthest < 0 || farthest >= extents[home].hint() ||
          !same(stride, steps[home] * times))
        return false;
      bound = farthest;
      strides[axis] = contents.strides()[home] * times;
      return true;
    };
    size_t home = 0;
    while (home < extents.size() && !claim(home)) ++home;
    if (home == extents.size()) return {};
  }
  return strided(contents, view.shape(), std::move(strides), offset);
}

std::vector<int64_t> element_offsets(Value x) {
  if (element_count(pin(x.shape())) == 0) return {};
  std::vector<int64_t> offsets = {x.offset().pin()};
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t extent = x.dim(axis).hint();
    if (extent == 1) continue;
    const int64_t stride = x.strides()[axis].pin();
    std::vector<int64_t> longer;
    for (const int64_t start : offsets) {
      for (int64_t i = 0; i < extent; ++i) longer.push_back(start + i * stride);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

}  // namespace sardonyx::ir
