// Shares out batches of matrix products among threads, in blocks that suit the caches.
#pragma once

#include "targets/cpu/matmul/output.h"
#include "targets/cpu/matmul/panels.h"

namespace sardonyx::cpu {

// Where the rows of the left-hand factor come from.
class RowSource {
 public:
  // Of a thread's scratch memory.
  virtual int64_t scratch_per_row() const = 0;
  // Sets the fields of `product` that describe A, for `count` rows of the first group.
  virtual void fetch(int64_t batch, int64_t first, int64_t count, std::byte* scratch,
                     Product& product) const = 0;

 protected:
  ~RowSource() = default;
};

// Rows of an array, read where they lie if the loops can, and copied a block at a time if not.
class StridedRows final : public RowSource {
 public:
  // `batches` and `rows` must outlive it.
  StridedRows(const std::byte* data, const Nest<1>& batches, const Nest<1>& rows, int64_t depth,
              int64_t depth_stride, const FactorTypes& types, const BlockConverter& converter);

  int64_t scratch_per_row() const override { return copy_pitch_; }
  void fetch(int64_t batch, int64_t first, int64_t count, std::byte* scratch,
             Product& product) const override;

 private:
  const std::byte* data_;
  const Nest<1>& batches_;
  const Nest<1>& rows_;
  int64_t depth_;
  int64_t depth_stride_;
  const BlockConverter& converter_;
  int64_t padding_;  // bytes that complete the last step
  int64_t copy_pitch_ = 0;
};

// The right-hand factor of each batch: packed beforehand, or a strided matrix that is packed as it is used.
struct RightFactor {
  const Nest<1>* batches = nullptr;  // gives the index of a packed matrix, or the offset of a strided one
  const Panels* panels = nullptr;
  const std::byte* data = nullptr;
  BlockStrides strides{};
  const BlockConverter* converter = nullptr;  // to FactorTypes::operand, from either form
};

// Batches lie one below the other in the output, and groups side by side. A group has its own packed matrix
// and the next `depth` steps of each segment of A.
struct Multiplication {
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t groups = 1;
  int64_t columns = 0;  // of one group
  int64_t segments = 1;
  int64_t depth = 0;  // of one segment, in elements
};

// Uses the stream's thread scratch. Each sum is added up in order of depth, however the work is divided.
void multiply(const Multiplication& shape, const FactorTypes& types, const RowSource& a, const RightFactor& b,
              const Output& output, Stream& stream);

}  // namespace sardonyx::cpu
