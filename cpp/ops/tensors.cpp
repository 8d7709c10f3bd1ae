#include "ops/tensors.h"

namespace sardonyx::ops {

Tensor with_axis(Tensor tensor, int axis) {
  tensor.shape.insert(tensor.shape.begin() + axis, 1);
  tensor.strides.insert(tensor.strides.begin() + axis, 0);
  return tensor;
}

Tensor element_along(const Tensor& tensor, int axis, int64_t position) {
  Tensor element = tensor.narrowed(axis, position, 1);
  element.shape.erase(element.shape.begin() + axis);
  element.strides.erase(element.strides.begin() + axis);
  return element;
}

Tensor zeroed(Run& run, DType dtype, const Shape& shape) {
  Tensor result = run.allocate(dtype, shape);
  Tensor zeros = Tensor::of(dtype, {}, std::vector<std::byte>(size_of(dtype)));
  zeros.shape = shape;
  zeros.strides.assign(shape.size(), 0);
  run.copy(zeros, result);
  return result;
}

Tensor joined(Run& run, std::span<const Object> parts, int64_t axis, bool new_axis) {
  const Tensor& first = parts[0].tensor();
  const int along = normalize_axis(axis, first.rank() + new_axis);
  Shape shape = new_axis ? with_axis(first, along).shape : first.shape;
  shape[along] = 0;
  for (const Object& object : parts) {
    const Tensor& part = object.tensor();
    bool fits = part.dtype == first.dtype && part.rank() == first.rank();
    for (int i = 0; fits && i < part.rank(); ++i) {
      fits = part.shape[i] == first.shape[i] || (i == along && !new_axis);
    }
    require(fits, "cannot ", new_axis ? "stack " : "concatenate ", first, " and ", part, " along axis ",
            axis);
    shape[along] += new_axis ? 1 : part.shape[along];
  }
  Tensor result = run.allocate(first.dtype, shape);
  int64_t start = 0;
  for (const Object& object : parts) {
    const Tensor& part = object.tensor();
    const int64_t length = new_axis ? 1 : part.shape[along];
    run.copy(part, new_axis ? element_along(result, along, start) : result.narrowed(along, start, length));
    start += length;
  }
  return result;
}

std::vector<int64_t> integers_of(Run& run, const Object& tensor) {
  const Tensor host = run.to_host(tensor.tensor());
  require(is_integer(host.dtype) || host.dtype == DType::Bool, "expected integers or bools, got ", host);
  std::vector<int64_t> numbers(host.size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = load_number(host.dtype, host.data + i * size_of(host.dtype)).bits;
  }
  return numbers;
}

int64_t integer_of(Run& run, const Object& tensor, std::string_view name) {
  require(tensor.tensor().size() == 1, name, " must have one element, got ", tensor);
  return integers_of(run, tensor)[0];
}

}  // namespace sardonyx::ops
