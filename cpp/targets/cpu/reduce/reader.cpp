// Gathers and widens blocks of an input.
#include "targets/cpu/reduce/reader.h"

namespace sardonyx::cpu {

Reader::Reader(DType dtype, Isa isa, DType as)
    : widen_(dtype, as, isa),
      width_(widen_.to_width()),
      keys_(loops<ReduceLoops>(isa).keys(compute_type(dtype))) {}

Rows Reader::read(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows, int64_t columns,
                  std::byte* buffer) const {
  if (is_direct(columns == 1 ? 1 : strides.column))
    return {data + offset * width_, strides.row, rows, columns};
  copy(data, offset, strides, rows, columns, buffer, columns);
  return {buffer, columns, rows, columns};
}

Rows Reader::read_keys(const std::byte* data, int64_t offset, BlockStrides strides, int64_t rows,
                       int64_t columns, KeyOrder order, std::byte* buffer) const {
  // Short rows are quicker gathered, and turned into keys as one.
  constexpr int64_t kShortestRow = 16;
  Rows block{buffer, columns, rows, columns};
  if (columns < kShortestRow && strides.row != columns) {
    copy(data, offset, strides, rows, columns, buffer, columns);
  } else {
    block = read(data, offset, strides, rows, columns, buffer);
  }
  const int64_t run = block.pitch == columns ? rows : 1;
  for (int64_t i = 0; i < rows; i += run) {
    keys_.to_keys(static_cast<const std::byte*>(block.data) + i * block.pitch * width_,
                  buffer + i * columns * width_, run * columns, order);
  }
  return {buffer, columns, rows, columns};
}

}  // namespace sardonyx::cpu
