// A strided array of one dtype that shares ownership of its memory.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "core/dtype.h"

namespace sardonyx {

using Shape = std::vector<int64_t>;

// The most axes that a tensor or a view may have. Kernels size their index arrays by it.
constexpr int kMaxRank = 32;
// The most elements that a tensor or a view may have. No byte count or offset can overflow below it.
constexpr int64_t kMaxElements = int64_t{1} << 48;

// Refuses a negative extent, and a shape past the limits above.
int64_t element_count(std::span<const int64_t> shape);
Shape dense_strides(std::span<const int64_t> shape);
std::string describe_type(DType dtype, const Shape& shape);  // float32[1, 512]

struct Tensor {
  DType dtype = DType::Undefined;
  Shape shape;
  Shape strides;              // in elements; may be zero or negative
  std::byte* data = nullptr;  // the element whose indices are all zero
  std::shared_ptr<Buffer> buffer;

  // Row-major, from the start of the buffer.
  static Tensor over(std::shared_ptr<Buffer> buffer, DType dtype, Shape shape);
  // Row-major and uninitialised, on the host. A string tensor starts as empty strings, with a pool.
  static Tensor empty(DType dtype, Shape shape);
  template <class T>
  static Tensor of(DType dtype, Shape shape, const std::vector<T>& elements) {
    return from_bytes(dtype, std::move(shape), std::as_bytes(std::span(elements)));
  }
  // Copies elements that are stored as in a Tensor.
  static Tensor from_bytes(DType dtype, Shape shape, std::span<const std::byte> bytes);
  static Tensor of_strings(Shape shape, const std::vector<std::string>& texts);

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return element_count(shape); }
  size_t bytes() const { return static_cast<size_t>(size()) * size_of(dtype); }
  Device device() const { return buffer->device; }
  bool is_dense() const;  // row-major without gaps

  // The elements of a dense host tensor.
  template <class T>
  std::span<T> elements() const {
    return {reinterpret_cast<T*>(data), static_cast<size_t>(size())};
  }
  // A view of `count` positions along an axis.
  Tensor narrowed(int axis, int64_t start, int64_t count) const;
};

std::string to_text(const Tensor& tensor);  // its type

}  // namespace sardonyx
