// Rearrangements that only change strides.
#include <algorithm>
#include <numeric>

#include "ir/builder.h"
#include "ir/layout.h"

namespace sardonyx::ir {
namespace {

Dims without(Dims dims, int axis) {
  dims.erase(dims.begin() + axis);
  return dims;
}

Dims with(Dims dims, int axis, Dim dim) {
  dims.insert(dims.begin() + axis, dim);
  return dims;
}

Axes identity(int rank) {
  Axes axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

void require_extents(const Dims& shape) {
  for (const Dim extent : shape) require(extent >= 0, "extents must not be negative, got shape ", shape);
}

// Axes that step through memory as one.
struct Run {
  Dim extent;
  Dim stride;
};

std::vector<Run> runs_from_innermost(Value x) {
  std::vector<Run> runs;
  for (int axis = x.rank(); axis-- > 0;) {
    if (same(x.dim(axis), 1)) continue;
    if (!runs.empty() && same(x.strides()[axis], runs.back().extent * runs.back().stride)) {
      runs.back().extent = runs.back().extent * x.dim(axis);
    } else {
      runs.push_back({x.dim(axis), x.strides()[axis]});
    }
  }
  if (runs.empty()) runs.push_back({1, 1});
  return runs;
}

}  // namespace

Value try_reshape(Value x, const Dims& shape) {
  if (same(x.shape(), shape)) return x;
  if (x.size().is(0)) return strided(x, shape, row_major_strides(shape), 0);
  const std::vector<Run> runs = runs_from_innermost(x);
  Dims strides(shape.size());
  size_t run = 0;
  Dim covered = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = runs[run].stride * covered;
    covered = covered * shape[axis];
    // The sizes agree, so the outermost run takes whatever is left.
    if (run + 1 < runs.size() && same(covered, runs[run].extent)) {
      ++run;
      covered = 1;
    }
  }
  return run + 1 == runs.size() ? strided(x, shape, std::move(strides), x.offset()) : Value();
}

Value reshape(Value x, const Dims& shape) {
  require_extents(shape);
  element_count(hints(shape));
  require(x.size() == product(shape), "cannot reshape ", x, " to ", shape);
  const Value view = try_reshape(x, shape);
  return view ? view : try_reshape(contiguous(x), shape);
}

Value flatten(Value x, int64_t first, int64_t last) {
  const int begin = x.axis(first);
  const int end = x.axis(last) + 1;
  require(begin < end, "cannot merge axes ", first, " to ", last, " of ", x);
  Dims shape = x.shape();
  shape[begin] = product(std::span(x.shape()).subspan(begin, end - begin));
  shape.erase(shape.begin() + begin + 1, shape.begin() + end);
  return reshape(x, shape);
}

Value unflatten(Value x, int64_t axis, const Dims& parts) {
  const int position = x.axis(axis);
  require_extents(parts);
  require(x.dim(axis) == product(parts), "cannot split axis ", axis, " of ", x, " into ", parts);
  Dims shape = without(x.shape(), position);
  Dims strides = without(x.strides(), position);
  Dims steps = row_major_strides(parts);
  for (Dim& step : steps) step = step * x.strides()[position];
  shape.insert(shape.begin() + position, parts.begin(), parts.end());
  strides.insert(strides.begin() + position, steps.begin(), steps.end());
  return strided(x, std::move(shape), std::move(strides), x.offset());
}

Value transpose(Value x, const Axes& permutation) {
  require(std::cmp_equal(permutation.size(), x.rank()), "a permutation of ", x, " must have ", x.rank(),
          " axes, got ", permutation);
  if (permutation == identity(x.rank())) return x;
  Dims shape;
  Dims strides;
  for (const int axis : normalize_axes(permutation, x.rank())) {
    shape.push_back(x.shape()[axis]);
    strides.push_back(x.strides()[axis]);
  }
  return strided(x, std::move(shape), std::move(strides), x.offset());
}

Value move_axis(Value x, int64_t from, int64_t to) {
  Axes order = identity(x.rank());
  order.erase(order.begin() + x.axis(from));
  order.insert(order.begin() + x.axis(to), x.axis(from));
  return transpose(x, order);
}

Value swap_axes(Value x, int64_t a, int64_t b) {
  Axes order = identity(x.rank());
  std::swap(order[x.axis(a)], order[x.axis(b)]);
  return transpose(x, order);
}

Value unsqueeze(Value x, int64_t axis) {
  const int position = normalize_axis(axis, x.rank() + 1);
  return strided(x, with(x.shape(), position, 1), with(x.strides(), position, 0), x.offset());
}

Value squeeze(Value x, int64_t axis) {
  require(x.dim(axis) == 1, "axis ", axis, " of ", x, " must have extent 1 to be removed");
  return strided(x, without(x.shape(), x.axis(axis)), without(x.strides(), x.axis(axis)), x.offset());
}

Value slice(Value x, int64_t axis, Dim start, Dim count, Dim step) {
  const int position = x.axis(axis);
  const Dim extent = x.dim(axis);
  if (start.is(0) && step.is(1) && same(count, extent)) return x;
  require(count >= 0, "a slice cannot have ", count, " elements");
  if (count.is(1)) step = 1;
  // One guard serves empty and full slices alike when the range is plainly inside.
  if (!(step.is(1) && start >= 0 && start <= extent - count) && count > 0) {
    const Dim last = start + (count - 1) * step;
    const bool may_wrap = count.hint() > 1 && (step.hint() > kMaxElements || step.hint() < -kMaxElements);
    require(!may_wrap && start >= 0 && start < extent && last >= 0 && last < extent, "a slice of ", count,
            " from ", start, " in steps of ", step, " leaves axis ", axis, " of ", x);
  }
  Dims shape = x.shape();
  Dims strides = x.strides();
  shape[position] = count;
  strides[position] = strides[position] * step;
  return strided(x, std::move(shape), std::move(strides), x.offset() + start * x.strides()[position]);
}

Value select(Value x, int64_t axis, Dim position) { return squeeze(slice(x, axis, position, 1), axis); }

Value flip(Value x, int64_t axis) { return slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1); }

Value diagonal(Value x, int64_t kept_axis, int64_t dropped_axis) {
  const int kept = x.axis(kept_axis);
  const int dropped = x.axis(dropped_axis);
  require(kept != dropped && x.dim(kept) == x.dim(dropped), "axes ", kept_axis, " and ", dropped_axis, " of ",
          x, " must be two of one extent");
  Dims strides = x.strides();
  strides[kept] = strides[kept] + strides[dropped];
  return strided(x, without(x.shape(), dropped), without(strides, dropped), x.offset());
}

Value windows(Value x, int64_t axis, Dim count, Dim size, Dim step, Dim dilation) {
  const int position = x.axis(axis);
  require_extents({count, size});
  require(step >= 0 && dilation >= 0 &&
              (count == 0 || size == 0 || (count - 1) * step + (size - 1) * dilation < x.dim(axis)),
          count, " windows of ", size, " in steps of ", step, " leave axis ", axis, " of ", x);
  Dims shape = with(x.shape(), position, count);
  Dims strides = with(x.strides(), position, x.strides()[position] * step);
  shape[position + 1] = size;
  strides[position + 1] = strides[position + 1] * dilation;
  return strided(x, std::move(shape), std::move(strides), x.offset());
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  Dims shape = a.size() >= b.size() ? a : b;
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Dim left = a[a.size() - back];
    const Dim right = b[b.size() - back];
    Dim& extent = shape[shape.size() - back];
    // Static ones first: they need no guard.
    if (left.is(1) || right.is(1)) {
      extent = left.is(1) ? right : left;
    } else if (left == right) {
      extent = right.is_static() ? right : left;
    } else {
      require(left == 1 || right == 1, "shapes ", a, " and ", b, " do not broadcast");
      extent = left.hint() == 1 ? right : left;
    }
  }
  return shape;
}

Value broadcast_to(Value x, const Dims& shape) {
  require(std::cmp_less_equal(x.rank(), shape.size()), "cannot broadcast ", x, " to ", shape);
  const size_t added = shape.size() - x.rank();
  Dims strides(shape.size(), 0);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Dim extent = axis < added ? 1 : x.shape()[axis - added];
    if (!extent.is(1) && extent == shape[axis]) {
      strides[axis] = x.strides()[axis - added];
    } else {
      require(extent == 1 && shape[axis] >= 0, "cannot broadcast ", x, " to ", shape);
    }
  }
  return strided(x, shape, std::move(strides), x.offset());
}

Value along_axis(Value vector, int64_t axis, int rank) {
  require(vector.rank() == 1, "expected one axis, got ", vector);
  const int position = normalize_axis(axis, rank);
  Dims shape(rank, 1);
  Dims strides(rank, 0);
  shape[position] = vector.dim(0);
  strides[position] = vector.strides()[0];
  return strided(vector, std::move(shape), std::move(strides), vector.offset());
}

Value bitcast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  require(size_of(x.dtype()) == size_of(dtype) && x.dtype() != DType::String && dtype != DType::String,
          "the bits of ", x.dtype(), " cannot be read as ", dtype);
  x = in_memory(x);
  return Builder::current().graph().add_view({&x.storage(), dtype, x.shape(), x.strides(), x.offset()});
}

Value contiguous(Value x) {
  if (is_dense(x) && x.storage().kind != Storage::Kind::Index) return x;
  if (auto elements = known_elements(x))
    return from_scalars(x.dtype(), hints(x.shape()), std::move(*elements));
  return copy(x);
}

}  // namespace sardonyx::ir
