// Values that no kernel computes: constants, formulas and positions.
#include <algorithm>

#include "ir/builder.h"
#include "ir/layout.h"

namespace sardonyx::ir {
namespace {

// Looking into a larger constant could mean unpacking a released weight.
constexpr int64_t kLargestInspectedConstant = 4096;

Value add_to_graph(Storage storage) { return Builder::current().graph().add_storage(std::move(storage)); }

bool is_inspectable(Value x) {
  const Storage& storage = x.storage();
  if (x.kind() != ObjectKind::Tensor || !is_real(x.dtype())) return false;
  switch (storage.kind) {
    case Storage::Kind::Constant: return product(storage.shape).hint() <= kLargestInspectedConstant;
    case Storage::Kind::Formula: return x.dtype() == storage.dtype;
    case Storage::Kind::Index: return true;
    default: return false;
  }
}

}  // namespace

Value constant(std::shared_ptr<const Constant> source) {
  const DType dtype = source->dtype();
  Dims shape = to_dims(source->shape());
  return add_to_graph({.kind = Storage::Kind::Constant,
                       .dtype = dtype,
                       .shape = std::move(shape),
                       .constant = std::move(source)});
}

Value constant(Tensor dense_host_tensor) {
  return constant(std::make_shared<Constant>(std::move(dense_host_tensor)));
}

Value scalar(Scalar element) { return from_scalars(element.dtype(), {}, {element}); }

Value scalar(double number, DType dtype) {
  if (is_real(dtype)) return scalar(convert(Number::of(number), dtype, {.saturate = false}));
  require(is_complex(dtype) || (dtype == DType::String && number == 0), "a number cannot be held as ", dtype);
  Tensor tensor = Tensor::empty(dtype, {});
  std::fill_n(tensor.data, tensor.bytes(), std::byte{0});
  if (is_complex(dtype)) store_number(convert(Number::of(number), compute_type(dtype)), tensor.data);
  return constant(std::move(tensor));
}

Value from_scalars(DType dtype, const Shape& shape, std::vector<Scalar> elements) {
  ensure(std::cmp_equal(elements.size(), element_count(shape)), elements.size(), " elements for shape ",
         shape);
  for (Scalar& element : elements) element = cast(element, dtype);
  if (!std::all_of(elements.begin(), elements.end(), [](Scalar element) { return element.is_static(); })) {
    return add_to_graph({.kind = Storage::Kind::Formula,
                         .dtype = dtype,
                         .shape = to_dims(shape),
                         .elements = std::move(elements)});
  }
  Tensor tensor = Tensor::empty(dtype, shape);
  for (size_t i = 0; i < elements.size(); ++i)
    store_number(elements[i].hint(), tensor.data + i * size_of(dtype));
  return constant(std::move(tensor));
}

Value from_dims(const Dims& dims) {
  return from_scalars(DType::Int64, {static_cast<int64_t>(dims.size())}, {dims.begin(), dims.end()});
}

Value full(const Dims& shape, double number, DType dtype) {
  return broadcast_to(scalar(number, dtype), shape);
}

Value iota(const Dims& shape, int64_t axis) {
  const int rank = static_cast<int>(shape.size());
  return broadcast_to(along_axis(arange(shape[normalize_axis(axis, rank)]), axis, rank), shape);
}

Value arange(Dim count) {
  require(count >= 0, "a count must not be negative, got ", count);
  return add_to_graph({.kind = Storage::Kind::Index, .dtype = DType::Int64, .shape = {count}});
}

Value none() {
  return add_to_graph(
      {.kind = Storage::Kind::Constant, .dtype = DType::Undefined, .object = ObjectKind::None});
}

std::optional<std::vector<Scalar>> known_elements(Value x) {
  if (x.kind() == ObjectKind::Tensor && is_real(x.dtype()) && is_static(x) && x.size().is(0)) {
    return std::vector<Scalar>();
  }
  if (!is_inspectable(x) || !is_static(x) || x.size().hint() > kMaxKnownElements) return std::nullopt;
  const Storage& storage = x.storage();
  const Tensor tensor = storage.constant ? storage.constant->tensor() : Tensor();
  std::vector<Scalar> elements;
  for (const int64_t offset : element_offsets(x)) {
    if (storage.kind == Storage::Kind::Formula) {
      elements.push_back(storage.elements.at(offset));
    } else {
      elements.emplace_back(storage.constant
                                ? load_number(x.dtype(), tensor.data + offset * size_of(x.dtype()))
                                : Number::of(offset));
    }
  }
  return elements;
}

std::optional<Number> uniform_constant(Value x) {
  if (x.storage().kind != Storage::Kind::Constant || !is_inspectable(x) || !x.offset().is_static())
    return std::nullopt;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!is_broadcast(x, axis)) return std::nullopt;
  }
  const Tensor tensor = x.storage().constant->tensor();
  const int64_t position = x.offset().hint() * size_of(x.dtype());
  if (position < 0 || std::cmp_greater_equal(position, tensor.bytes())) return std::nullopt;  // x is empty
  return load_number(x.dtype(), tensor.data + position);
}

}  // namespace sardonyx::ir
