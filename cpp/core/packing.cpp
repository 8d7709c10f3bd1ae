#include "core/packing.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/error.h"

namespace sardonyx {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are copied as they lie in a file");

// Eight elements of any width fill a whole number of bytes.
constexpr size_t kGroup = 8;
constexpr uint64_t kEveryByte = 0x0101010101010101;

// Moves eight fields of `bits` bits apart, to a byte each: by halves, then quarters, then one by one.
uint64_t spread(uint64_t word, size_t bits) {
  const uint64_t four = (uint64_t{1} << 4 * bits) - 1;
  const uint64_t two = ((uint64_t{1} << 2 * bits) - 1) * 0x0000000100000001;
  const uint64_t one = ((uint64_t{1} << bits) - 1) * 0x0001000100010001;
  word = (word & four) | ((word >> 4 * bits) & four) << 32;
  word = (word & two) | ((word >> 2 * bits) & two) << 16;
  return (word & one) | ((word >> bits) & one) << 8;
}

uint64_t squeeze(uint64_t word, size_t bits) {
  word &= ((uint64_t{1} << bits) - 1) * kEveryByte;
  word = (word & 0x00ff00ff00ff00ff) | ((word >> 8) & 0x00ff00ff00ff00ff) << bits;
  word = (word & 0x0000ffff0000ffff) | ((word >> 16) & 0x0000ffff0000ffff) << 2 * bits;
  return (word & 0xffffffff) | (word >> 32) << 4 * bits;
}

// Maps groups of `from_step` bytes to groups of `to_step`. Whole words are moved wherever they fit; what
// a store leaves past its group, the next one overwrites.
template <class Transform>
void map_groups(std::span<const std::byte> from, size_t from_step, std::span<std::byte> to, size_t to_step,
                Transform transform) {
  const auto move = [&](size_t read, size_t read_bytes, size_t written, size_t written_bytes) {
    uint64_t word = 0;
    std::memcpy(&word, &from[read], read_bytes);
    word = transform(word);
    std::memcpy(&to[written], &word, written_bytes);
  };
  size_t read = 0;
  size_t written = 0;
  for (; read + kGroup <= from.size() && written + kGroup <= to.size();
       read += from_step, written += to_step) {
    move(read, kGroup, written, kGroup);
  }
  for (; written < to.size(); read += from_step, written += to_step) {
    move(read, std::min(from_step, from.size() - read), written, std::min(to_step, to.size() - written));
  }
}

}  // namespace

size_t raw_data_size(DType dtype, const Shape& shape) {
  require(info(dtype).bits > 0, "a tensor of dtype ", dtype, " has no form as raw bytes");
  return (static_cast<size_t>(element_count(shape)) * info(dtype).bits + 7) / 8;
}

Tensor from_raw_data(DType dtype, Shape shape, std::span<const std::byte> raw_data) {
  const size_t expected = raw_data_size(dtype, shape);
  require(raw_data.size() == expected, dtype, shape, " takes ", expected, " bytes, got ", raw_data.size());
  const size_t bits = info(dtype).bits;
  if (bits >= 8) return Tensor::from_bytes(dtype, std::move(shape), raw_data);
  Tensor tensor = Tensor::empty(dtype, std::move(shape));
  map_groups(raw_data, bits, tensor.elements<std::byte>(), kGroup,
             [bits](uint64_t word) { return spread(word, bits); });
  return tensor;
}

void to_raw_data(const Tensor& tensor, std::span<std::byte> raw_data) {
  ensure(tensor.is_dense() && raw_data.size() == raw_data_size(tensor.dtype, tensor.shape), "cannot pack ",
         tensor, " into ", raw_data.size(), " bytes");
  const size_t bits = info(tensor.dtype).bits;
  if (bits >= 8) {
    std::copy_n(tensor.data, raw_data.size(), raw_data.data());
  } else {
    map_groups(tensor.elements<const std::byte>(), kGroup, raw_data, bits,
               [bits](uint64_t word) { return squeeze(word, bits); });
  }
}

}  // namespace sardonyx
