// Shares the rows of an input among threads, for kernels that need each row whole.
#pragma once

#include "targets/cpu/reduce/reader.h"

namespace sardonyx::cpu {

// A row is the last `axes` axes of a tensor that is not empty. A batch is some consecutive rows.
class RowBatches {
 public:
  struct Batch {
    int64_t offset;  // of its first element in the input
    int64_t first;   // the number of its first row, in row-major order
    int64_t count;
  };

  RowBatches(const Argument& x, int axes, const Reader& reader);

  int64_t length() const { return length_; }
  int64_t bytes() const { return batch_ * length_ * reader_.width(); }  // of a batch in the compute type
  BlockStrides strides() const { return {rows_.strides[0], columns_.strides[0]}; }  // if a row is one axis

  // Where they lie if they can be, else dense in the buffer.
  Rows read(const Batch& batch, std::byte* buffer) const;

  int64_t most_threads(int threads) const {
    return std::min<int64_t>(threads, outer_.size() * divide_up(rows_.extent, batch_));
  }
  // Calls body(batch, thread) on each. `grain` is in elements.
  template <class Body>
  void run(ThreadPool& pool, int64_t grain, const Body& body) const {
    const int64_t per_axis = divide_up(rows_.extent, batch_);
    pool.for_each(outer_.size() * per_axis, divide_up(grain, batch_ * length_),
                  [&](int64_t index, int thread) {
                    const Nest<2>::Cursor cursor(outer_, index / per_axis);
                    const int64_t row = index % per_axis * batch_;
                    body(Batch{cursor[0] + row * rows_.strides[0], cursor[1] + row * rows_.strides[1],
                               std::min(batch_, rows_.extent - row)},
                         thread);
                  });
  }

 private:
  const Argument& x_;
  const Reader& reader_;
  Nest<2> outer_;  // input offsets, row numbers
  Nest<2>::Axis rows_;
  Nest<1> lines_;
  Nest<1>::Axis columns_;
  int64_t length_;
  int64_t batch_;
};

}  // namespace sardonyx::cpu
