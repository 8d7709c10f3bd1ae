// Joining, padding, gathering and scattering; and work on the host.
#include <algorithm>

#include "ir/builder.h"
#include "ir/layout.h"
#include "ir/mosaic.h"
#include "ir/primitives.h"

namespace sardonyx::ir {
namespace {

Dims permuted(const Dims& dims, const Axes& order) {
  Dims result;
  for (const int64_t axis : order) result.push_back(dims[axis]);
  return result;
}

// A fresh storage of this shape, laid out in this order.
Value result_in_order(DType dtype, const Dims& shape, const Axes& order) {
  return transpose(Builder::current().result(dtype, permuted(shape, order)), inverse(order));
}

// Fills `whole`, a fresh storage in `order`, by copying each piece to its place.
Value assemble(Value whole, const Axes& order, const Values& pieces, const Values& places) {
  if (is_static(whole) && whole.size().hint() <= kMaxKnownElements && is_real(whole.dtype())) {
    std::vector<Scalar> elements(whole.size().hint(), Number{whole.dtype()});
    size_t done = 0;
    for (; done < pieces.size(); ++done) {
      const auto known = known_elements(pieces[done]);
      if (!known) break;
      const std::vector<int64_t> offsets = element_offsets(places[done]);
      for (size_t i = 0; i < offsets.size(); ++i) elements[offsets[i]] = (*known)[i];
    }
    if (done == pieces.size()) {
      return view_through(whole,
                          from_scalars(whole.dtype(), hints(whole.storage().shape), std::move(elements)));
    }
  }
  Node node{.primitive = std::make_shared<Copy>()};
  for (size_t i = 0; i < pieces.size(); ++i) {
    node.inputs.push_back(transpose(pieces[i], order));
    node.outputs.push_back(transpose(places[i], order));
  }
  Builder::current().emit(std::move(node));
  return whole;
}

Dim checked_index(Dim index, Dim extent) {
  const Dim position = index < 0 ? index + extent : index;
  if (position < 0 || position >= extent) {
    fail(ErrorKind::Input, "index ", index, " is out of range for an axis of extent ", extent);
  }
  return position;
}

// The shape s that the leading axes of `data` and the indices share.
Dims shared_shape(Value data, const Values& indices) {
  require(std::cmp_less_equal(indices.size(), data.rank()), "cannot index ", indices.size(), " axes of ",
          data);
  Dims shape(data.shape().begin(), data.shape().end() - std::ssize(indices));
  for (const Value index : indices) shape = broadcast_shapes(shape, index.shape());
  return shape;
}

Value broadcast_leading(Value data, Dims shape, size_t indexed_axes) {
  shape.insert(shape.end(), data.shape().end() - static_cast<int64_t>(indexed_axes), data.shape().end());
  return broadcast_to(data, shape);
}

void append_indices(Values& inputs, const Values& indices, const Dims& shape) {
  for (const Value index : indices) {
    require(is_integer(index.dtype()), "indices must be integers, got ", index);
    inputs.push_back(broadcast_to(index.dtype() == DType::Int32 ? index : cast(index, DType::Int64), shape));
  }
}

// A gather from known data at static positions; absent otherwise. `inputs` are the primitive's.
Value gather_on_host(const Values& inputs) {
  const Value data = inputs[0];
  const int leading = inputs[1].rank();
  const Storage::Kind kind = data.storage().kind;
  if (kind == Storage::Kind::Input || kind == Storage::Kind::Computed || !is_static(data)) return {};
  if (!known_elements(inputs[1])) return {};

  const Value starts = strided(data, inputs[1].shape(),
                               {data.strides().begin(), data.strides().begin() + leading}, data.offset());
  std::vector<int64_t> offsets = element_offsets(starts);
  for (int k = 1; k < std::ssize(inputs); ++k) {
    const auto positions = known_elements(inputs[k]);
    if (!positions) return {};
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (!(*positions)[i].is_static()) return {};
      const int axis = leading + k - 1;
      offsets[i] += checked_index((*positions)[i].dim(), data.dim(axis)).hint() * data.strides()[axis].hint();
    }
  }
  std::vector<Scalar> elements;
  for (const int64_t offset : offsets) {
    const auto element = known_elements(strided(data, {}, {}, offset));
    if (!element) return {};
    elements.push_back(element->front());
  }
  return is_real(data.dtype()) ? from_scalars(data.dtype(), hints(starts.shape()), std::move(elements))
                               : Value();
}

}  // namespace

Value concat(const Values& parts, int64_t axis) {
  require(!parts.empty(), "there must be at least one tensor to join");
  const Value first = parts[0];
  const int position = first.axis(axis);
  Dims shape = first.shape();
  shape[position] = 0;
  Values pieces;
  for (const Value part : parts) {
    bool fits = part.dtype() == first.dtype() && part.rank() == first.rank();
    for (int other = 0; fits && other < first.rank(); ++other)
      fits = other == position || part.dim(other) == shape[other];
    require(fits, "tensors joined along axis ", axis, " must agree in dtype and in every other extent, got ",
            first, " and ", part);
    shape[position] = shape[position] + part.dim(position);
    if (!part.dim(position).is(0)) pieces.push_back(part);
  }
  if (pieces.size() <= 1) return pieces.empty() ? first : pieces[0];

  const Axes order = memory_order(pieces);
  const Value whole = result_in_order(first.dtype(), shape, order);
  Values places;
  Dim offset = 0;
  for (const Value piece : pieces) {
    places.push_back(strided(whole, piece.shape(), whole.strides(), offset));
    offset = offset + piece.dim(position) * whole.strides()[position];
  }
  return assemble(whole, order, pieces, places);
}

Value mosaic(const std::vector<MosaicPiece>& pieces) {
  const MosaicPiece& last = pieces.back();
  if (pieces.size() == 1) return last.value;
  Dims shape = last.corner;
  for (int axis = 0; axis < last.value.rank(); ++axis) shape[axis] = shape[axis] + last.value.dim(axis);
  Values all;
  for (const MosaicPiece& piece : pieces) all.push_back(piece.value);
  const Axes order = memory_order(all);
  const Value whole = result_in_order(last.value.dtype(), shape, order);
  Values values;
  Values places;
  for (const auto& [value, corner] : pieces) {
    if (value.size().is(0) && !places.empty()) continue;
    values.push_back(value);
    Value place = whole;
    for (int axis = 0; axis < whole.rank(); ++axis) place = slice(place, axis, corner[axis], value.dim(axis));
    places.push_back(place);
  }
  return assemble(whole, order, values, places);
}

Value stack(const Values& parts, int64_t axis) {
  Values raised;
  for (const Value part : parts) raised.push_back(unsqueeze(part, axis));
  return concat(raised, axis);
}

Value pad(Value x, const Dims& before, const Dims& after, Term fill) {
  require(std::ssize(before) == x.rank() && std::ssize(after) == x.rank(), "padding ", x, " takes ", x.rank(),
          " amounts on each side, got ", before, " and ", after);
  Dims shape;
  Dims lead;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim extent = x.dim(axis);
    for (const Dim amount : {before[axis], after[axis]}) {
      require(amount <= kMaxElements && amount >= -kMaxElements, "a pad of ", amount, " is too large");
    }
    shape.push_back(extent + before[axis] + after[axis]);
    require(shape[axis] >= 0, "pads of ", before[axis], " and ", after[axis], " remove more than axis ", axis,
            " of ", x);
    const Dim start = before[axis] < 0 ? -before[axis] : 0;
    const Dim end = after[axis] < 0 ? extent + after[axis] : extent;
    const bool keeps_any = start <= end;
    x = keeps_any ? slice(x, axis, start, end - start) : slice(x, axis, 0, 0);
    lead.push_back(keeps_any ? before[axis] + start : 0);
  }
  if (same(shape, x.shape())) return x;

  Value filler = fill.value();
  if (!filler)
    filler = is_real(x.dtype()) ? scalar(cast(fill.number(), x.dtype(), {.saturate = false}))
                                : scalar(fill.number().pin().real(), x.dtype());
  require(filler.dtype() == x.dtype() && filler.size() == 1, "the fill must be one ", x.dtype(), ", got ",
          filler);
  filler = reshape(filler, {});

  const Axes order = memory_order({x});
  const Value whole = result_in_order(x.dtype(), shape, order);
  Values pieces;
  Values places;
  Value interior = whole;
  for (const int64_t axis : order) {
    const Dim end = lead[axis] + x.dim(axis);
    for (const Value margin :
         {slice(interior, axis, 0, lead[axis]), slice(interior, axis, end, shape[axis] - end)}) {
      if (margin.size().is(0)) continue;
      pieces.push_back(broadcast_to(filler, margin.shape()));
      places.push_back(margin);
    }
    interior = slice(interior, axis, lead[axis], x.dim(axis));
  }
  pieces.push_back(x);
  places.push_back(interior);
  return assemble(whole, order, pieces, places);
}

Value take(Value data, Value indices, int64_t axis) {
  const int position = data.axis(axis);
  require(is_integer(indices.dtype()), "indices must be integers, got ", indices);
  if (const auto known = known_elements(indices); known && known->size() == 1) {
    const Value picked = slice(data, position, checked_index(known->front().dim(), data.dim(position)), 1);
    return unflatten(picked, position, indices.shape());
  }
  // A constant's rows are gathered as they are asked for, however it happens to be stored.
  const bool keeps_order = indices.rank() == 1 && data.storage().kind == Storage::Kind::Computed;
  const Axes order = keeps_order ? memory_order({data}) : Axes();
  const int moved = keeps_order ? static_cast<int>(inverse(order)[position]) : position;
  if (keeps_order) data = transpose(data, order);

  const int trailing = data.rank() - moved - 1;
  data = move_axis(data, moved, -1);
  for (int i = 0; i < indices.rank(); ++i) data = unsqueeze(data, moved);
  for (int i = 0; i < trailing; ++i) indices = unsqueeze(indices, -1);
  const Value result = gather(data, {indices});
  return keeps_order ? transpose(result, inverse(order)) : result;
}

Value gather(Value data, const Values& indices) {
  if (indices.empty()) return data;
  const Dims shape = shared_shape(data, indices);
  Values inputs = {broadcast_leading(data, shape, indices.size())};
  append_indices(inputs, indices, shape);
  if (const Value known = gather_on_host(inputs)) return known;
  return Builder::current().emit(std::make_shared<Gather>(), std::move(inputs), data.dtype(), shape);
}

Value scatter(Value initial, const std::function<Value(Value)>& address, const Values& indices, Value updates,
              Reduction op) {
  require(updates.dtype() == initial.dtype(), "updates must be ", initial.dtype(), ", got ", updates);
  require(op == Reduction::Replace || is_real(initial.dtype()) ||
              (is_complex(initial.dtype()) && op <= Reduction::Product),
          "this reduction is not defined on ", initial.dtype());
  Builder& builder = Builder::current();
  const Value whole = builder.result(initial.dtype(), initial.shape());
  const Value addressed = address(whole);
  ensure(&addressed.storage() == &whole.storage(), "a scatter's address is not a view");
  const Dims shape = broadcast_shapes(shared_shape(addressed, indices), updates.shape());

  auto primitive = std::make_shared<Scatter>();
  primitive->op = op;
  Node node{.primitive = std::move(primitive),
            .inputs = {initial, broadcast_to(updates, shape)},
            .outputs = {whole, broadcast_leading(addressed, shape, indices.size())}};
  append_indices(node.inputs, indices, shape);
  return builder.emit(std::move(node));
}

Values on_host(std::string label, const Values& inputs, const std::vector<TensorType>& outputs,
               HostKernel function, int64_t row_grain) {
  Builder& builder = Builder::current();
  auto primitive = std::make_shared<Host>();
  primitive->label = std::move(label);
  primitive->function = std::move(function);
  primitive->row_grain = row_grain;
  Values results;
  for (const TensorType& type : outputs) results.push_back(builder.result(type.dtype, type.shape));
  builder.emit({.primitive = std::move(primitive), .inputs = inputs, .outputs = results});
  return results;
}

}  // namespace sardonyx::ir
