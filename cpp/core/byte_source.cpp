#include "core/byte_source.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/error.h"
#include "core/large_blocks.h"
#include "core/packing.h"
#include "core/weight_memory.h"

namespace sardonyx {

void ByteSource::check_range(uint64_t offset, uint64_t length) const {
  require(offset <= size_ && length <= size_ - offset, "the data is cut short: expected ", length,
          " bytes at offset ", offset, ", but there are ", size_, " in all");
}

void ByteSource::read(uint64_t offset, std::span<std::byte> into) const {
  check_range(offset, into.size());
  if (descriptor_ < 0) {
    std::copy_n(memory_ + offset, into.size(), into.data());
    return;
  }
  while (!into.empty()) {
    const ssize_t count = pread(descriptor_, into.data(), into.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    require(count > 0, "cannot read the file: ", count < 0 ? std::strerror(errno) : "it became shorter");
    into = into.subspan(count);
    offset += count;
  }
}

Tensor ByteSource::read_tensor(DType dtype, Shape shape, uint64_t offset, uint64_t length,
                               const ForEach& for_each) const {
  const size_t expected = raw_data_size(dtype, shape);
  require(length == expected, dtype, shape, " takes ", expected, " bytes, got ", length);
  check_range(offset, length);
  // Packed elements are spread out, and bools made 0 or 1, on the way from the raw bytes.
  const bool is_verbatim = info(dtype).bits >= 8 && dtype != DType::Bool;
  Tensor tensor = is_verbatim ? Tensor::over(allocate_weights(length), dtype, shape)
                              : Tensor::empty(DType::UInt8, {static_cast<int64_t>(length)});
  constexpr uint64_t kPiece = LargeBlock::kSmallest;
  for_each(static_cast<int64_t>((length + kPiece - 1) / kPiece), [&](int64_t piece) {
    const uint64_t start = piece * kPiece;
    read(offset + start, {tensor.data + start, std::min(kPiece, length - start)});
  });
  return is_verbatim ? tensor : from_raw_data(dtype, std::move(shape), {tensor.data, length});
}

}  // namespace sardonyx
