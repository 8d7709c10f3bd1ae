// Chooses how many rows go together, and gathers them.
#include "targets/cpu/reduce/row_batches.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kBatchBytes = 12 << 10;
// Rows that are interleaved in memory are read a cache line's worth at a time, as far as this allows.
constexpr int64_t kInterleavedRows = 16;
constexpr int64_t kInterleavedBytes = 4 << 20;
// They are transposed in pieces whose source lines stay in L1.
constexpr int64_t kTransposedColumns = 128;

}  // namespace

RowBatches::RowBatches(const Argument& x, int axes, const Reader& reader) : x_(x), reader_(reader) {
  const size_t first = x.shape.size() - axes;
  for (size_t axis = first; axis < x.shape.size(); ++axis) lines_.push({x.shape[axis], {x.strides[axis]}});
  length_ = lines_.size();
  columns_ = lines_.take_last();
  int64_t step = element_count(std::span(x.shape).first(first));
  for (size_t axis = 0; axis < first; ++axis) {
    step /= x.shape[axis];
    outer_.push({x.shape[axis], {x.strides[axis], step}});
  }
  rows_ = outer_.take_last();
  const int64_t row_bytes = length_ * reader.width();
  batch_ = kBatchBytes / row_bytes;
  if (rows_.strides[0] == 1)
    batch_ = std::max(batch_, std::min(kInterleavedRows, kInterleavedBytes / row_bytes));
  if (batch_ > kInterleavedRows) batch_ -= batch_ % kInterleavedRows;
  batch_ = std::clamp<int64_t>(batch_, 1, rows_.extent);
}

Rows RowBatches::read(const Batch& batch, std::byte* buffer) const {
  if (lines_.rank == 0 && (rows_.strides[0] != 1 || length_ <= kTransposedColumns)) {
    return reader_.read(x_.data, batch.offset, strides(), batch.count, length_, buffer);
  }
  const int64_t width = reader_.width();
  const int64_t column_stride = columns_.strides[0];
  Nest<1>::Cursor line(lines_, 0);
  for (int64_t start = 0; start < length_; start += columns_.extent, line.advance()) {
    for (int64_t column = 0; column < columns_.extent; column += kTransposedColumns) {
      reader_.copy(x_.data, batch.offset + line[0] + column * column_stride, strides(), batch.count,
                   std::min(kTransposedColumns, columns_.extent - column), buffer + (start + column) * width,
                   length_);
    }
  }
  return {buffer, length_, batch.count, length_};
}

}  // namespace sardonyx::cpu
