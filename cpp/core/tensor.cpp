#include "core/tensor.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/strings.h"

namespace sardonyx {

int64_t element_count(std::span<const int64_t> shape) {
  if (shape.size() > kMaxRank) {
    fail(ErrorKind::Unsupported, "a tensor may have at most ", kMaxRank, " axes, got ", shape.size());
  }
  // Zero extents are left out of the limit, so that an empty tensor's strides cannot overflow either.
  int64_t count = 1;
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) {
      fail(ErrorKind::Model, "extents must not be negative, got shape ", Shape(shape.begin(), shape.end()));
    }
    empty |= extent == 0;
    if (__builtin_mul_overflow(count, std::max<int64_t>(extent, 1), &count) || count > kMaxElements) {
      fail(ErrorKind::OutOfMemory, "a tensor may have at most 2^48 elements, got shape ",
           Shape(shape.begin(), shape.end()));
    }
  }
  return empty ? 0 : count;
}

Shape dense_strides(std::span<const int64_t> shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string describe_type(DType dtype, const Shape& shape) { return cat(dtype, shape); }

std::string to_text(const Tensor& tensor) { return describe_type(tensor.dtype, tensor.shape); }

Tensor Tensor::over(std::shared_ptr<Buffer> buffer, DType dtype, Shape shape) {
  Shape strides = dense_strides(shape);
  std::byte* data = buffer->data;
  return {dtype, std::move(shape), std::move(strides), data, std::move(buffer)};
}

Tensor Tensor::empty(DType dtype, Shape shape) {
  auto buffer = allocate_host(element_count(shape) * size_of(dtype));
  if (dtype == DType::String) {
    std::fill_n(buffer->data, buffer->bytes, std::byte{0});
    buffer->strings = std::make_shared<StringPool>();
  }
  return over(std::move(buffer), dtype, std::move(shape));
}

Tensor Tensor::from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes) {
  Tensor tensor = empty(dtype, std::move(shape));
  require(bytes.size() == tensor.bytes(), tensor, " takes ", tensor.bytes(), " bytes, got ", bytes.size());
  std::copy(bytes.begin(), bytes.end(), tensor.data);
  return tensor;
}

Tensor Tensor::of_strings(Shape shape, const std::vector<std::string>& texts) {
  require(std::cmp_equal(texts.size(), element_count(shape)), "string", shape, " cannot hold ", texts.size(),
          " strings");
  Tensor tensor = empty(DType::String, std::move(shape));
  StringHandle* handle = tensor.elements<StringHandle>().data();
  for (const std::string& text : texts) *handle++ = tensor.buffer->strings->intern(text);
  return tensor;
}

bool Tensor::is_dense() const {
  int64_t expected = 1;
  bool dense = true;
  for (size_t axis = shape.size(); axis-- > 0;) {
    dense &= shape[axis] == 1 || strides[axis] == expected;
    expected *= shape[axis];
  }
  return dense || expected == 0;
}

Tensor Tensor::narrowed(int axis, int64_t start, int64_t count) const {
  ensure(start >= 0 && count >= 0 && count <= shape.at(axis) - start, "a view leaves ", *this);
  Tensor view = *this;
  view.shape[axis] = count;
  view.data += start * strides[axis] * size_of(dtype);
  return view;
}

}  // namespace sardonyx
