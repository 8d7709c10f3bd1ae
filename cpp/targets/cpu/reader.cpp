// Gathers and widens blocks of an input.
#include "targets/cpu/reader.h"

namespace sardonyx::cpu {
namespace {

// Narrow elements that are not adjacent are gathered here before they are widened.
constexpr int64_t kStagingBytes = 8 << 10;
// A cache line of the narrowest elements, so that a transposed input is read whole.
constexpr int64_t kStagingRows = 64;

}  // namespace

Reader::Reader(DType dtype, Isa isa)
    : stored_width_(size_of(dtype)),
      width_(size_of(compute_type(dtype))),
      copy_block_(copy_block_for(stored_width_, isa)),
      widen_(loops<ConvertLoops>(isa).widen[static_cast<int>(dtype)]),
      keys_(loops<ReduceLoops>(isa).keys(compute_type(dtype))) {}

Rows Reader::read(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
                  std::byte* buffer) const {
  if (is_direct(columns == 1 ? 1 : strides.column))
    return {data + offset * width_, strides.row, rows, columns};
  copy(data, offset, strides, rows, columns, buffer, columns);
  return {buffer, columns, rows, columns};
}

void Reader::copy(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
                  std::byte* buffer, int64_t pitch) const {
  data += offset * stored_width_;
  if (!widen_) return copy_block_(data, strides, buffer, {pitch, 1}, rows, columns);
  const auto widen_rows = [&](const std::byte* from, int64_t from_pitch, std::byte* to, int64_t count,
                              int64_t length) {
    if (from_pitch == length && pitch == length) return widen_(from, to, count * length, {});
    for (int64_t i = 0; i < count; ++i) {
      widen_(from + i * from_pitch * stored_width_, to + i * pitch * width_, length, {});
    }
  };
  if (strides.column == 1) return widen_rows(data, strides.row, buffer, rows, columns);

  alignas(kAlignment) std::byte staging[kStagingBytes];
  for (int64_t row = 0; row < rows; row += kStagingRows) {
    const int64_t count = std::min(kStagingRows, rows - row);
    const int64_t widest = kStagingBytes / stored_width_ / count;
    for (int64_t column = 0; column < columns; column += widest) {
      const int64_t length = std::min(widest, columns - column);
      copy_block_(data + (row * strides.row + column * strides.column) * stored_width_, strides, staging,
                  {length, 1}, count, length);
      widen_rows(staging, length, buffer + (row * pitch + column) * width_, count, length);
    }
  }
}

Rows Reader::read_keys(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows,
                       int64_t columns, KeyOrder order, std::byte* buffer) const {
  const Rows block = read(data, offset, strides, rows, columns, buffer);
  const int64_t run = block.pitch == columns ? rows : 1;
  for (int64_t i = 0; i < rows; i += run) {
    keys_.to_keys(static_cast<const std::byte*>(block.data) + i * block.pitch * width_,
                  buffer + i * columns * width_, run * columns, order);
  }
  return {buffer, columns, rows, columns};
}

}  // namespace sardonyx::cpu
