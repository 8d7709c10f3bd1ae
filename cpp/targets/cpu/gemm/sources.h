// Where a product's factors come from, and how a block of each reaches the microkernel. A source is made when
// its command is prepared, and gets its address in each run.
#pragma once

#include "targets/cpu/gemm/blocking.h"
#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {

// A: strided, or a convolution's windows (conv/window_rows.h).
class RowSource {
 public:
  virtual ~RowSource() = default;
  virtual int64_t scratch_per_row() const = 0;
  // Sets the fields of `call` that describe A, for `count` rows of the first group.
  virtual void fetch(int64_t batch, int64_t first, int64_t count, std::byte* scratch,
                     GemmCall& call) const = 0;
};

// Rows of an array, read where they lie if the microkernel can, and copied a block at a time if not.
class StridedRows final : public RowSource {
 public:
  StridedRows(const Nest<1>& batches, const Nest<1>& rows, int64_t depth, int64_t depth_stride,
              const GemmTypes& types, const BlockConverter& converter, bool is_permuted = false);

  int64_t scratch_per_row() const override { return copy_pitch_; }
  void fetch(int64_t batch, int64_t first, int64_t count, std::byte* scratch, GemmCall& call) const override;

  const std::byte* data = nullptr;
  const int64_t* origins = nullptr;  // if set, each batch's offset
  const int64_t* order = nullptr;    // if permuted, the row at each place

 private:
  Nest<1> batches_;
  Nest<1> rows_;
  int64_t depth_;
  int64_t depth_stride_;
  const BlockConverter& converter_;
  int64_t padding_;  // bytes that complete the last step
  int64_t copy_pitch_ = 0;
};

// B: packed, strided, or quantized (quantized/).
class PanelSource {
 public:
  struct Place {
    int64_t batch, group, step, column;
  };

  virtual ~PanelSource() = default;
  // Makes a call that lacks only B, from this place on. `buffer` holds a block of one panel.
  virtual void multiply(GemmCall& call, const Place& place, std::byte* buffer) const = 0;

  Access access = Access::Packed;
  int64_t width = 0;                 // of a panel
  int64_t bytes = 0;                 // that a matrix spans, if it is read in place
  const int64_t* origins = nullptr;  // if set, where each batch's matrix is, in place of its strides
};

class PackedPanels final : public PanelSource {
 public:
  // `batches` gives each one's first matrix.
  PackedPanels(const Panels& panels, const GemmShape& shape, const GemmTypes& types,
               const Nest<1>& batches = {});
  void multiply(GemmCall& call, const Place& place, std::byte* buffer) const override;

 private:
  const Panels& panels_;
  const WeightRule* rule_;
  Nest<1> batches_;
};

// A matrix that changes from run to run, read where it lies or packed as it is used.
class StridedPanels final : public PanelSource {
 public:
  StridedPanels(const Nest<1>& batches, BlockStrides strides, const GemmShape& shape, const GemmTypes& types,
                const BlockConverter& converter, const Machine& machine);
  void multiply(GemmCall& call, const Place& place, std::byte* buffer) const override;

  const std::byte* data = nullptr;

 private:
  Nest<1> batches_;
  BlockStrides strides_;
  int64_t depth_;
  const GemmTypes& types_;
  const BlockConverter& converter_;
};

}  // namespace sardonyx::cpu
