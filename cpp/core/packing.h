// Tensors to and from ONNX's raw_data: little-endian, with sub-byte elements in one stream of bits,
// lowest first.
#pragma once

#include "core/tensor.h"

namespace sardonyx {

// The last byte of a packed tensor is padded with zeros. Strings have no such form, and are a ModelError.
size_t raw_data_size(DType dtype, const Shape& shape);
// Copies. ModelError, before anything is allocated, unless the length is the one that the shape takes.
Tensor from_raw_data(DType dtype, Shape shape, std::span<const std::byte> raw_data);
// From a dense host tensor, into exactly raw_data_size() bytes.
void to_raw_data(const Tensor& tensor, std::span<std::byte> raw_data);

}  // namespace sardonyx
