// ONNX's Cast between real dtypes, on dense runs of elements, on strided blocks and on whole tensors.
#pragma once

#include "targets/cpu/elementwise/isa/convert.h"
#include "targets/cpu/elementwise/isa/move.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {

// The loops for one pair of dtypes, chained through tiles that stay in L1.
class Conversion {
 public:
  Conversion(DType from, DType to, CastMode mode, Isa isa);

  // On the calling thread. The two runs do not overlap.
  void operator()(const void* from, void* to, int64_t count) const;

 private:
  ConvertLoop steps_[3] = {};
  int step_count_ = 0;
  int from_width_;
  int to_width_;
  CastMode mode_;
};

// Copies two-dimensional strided blocks, converting them on the way.
class BlockConverter {
 public:
  BlockConverter(DType from, DType to, Isa isa);

  void operator()(const std::byte* from, BlockStrides from_strides, std::byte* to, BlockStrides to_strides,
                  int64_t rows, int64_t columns) const;
  bool converts() const { return converts_; }
  CopyBlock gather() const { return gather_; }  // without converting
  int from_width() const { return from_width_; }
  int to_width() const { return to_width_; }

 private:
  Conversion conversion_;
  bool converts_;
  int from_width_;
  int to_width_;
  CopyBlock gather_;
  CopyBlock scatter_;
};

// A dense copy of a host tensor with any strides, made by all of the machine's threads.
Tensor convert_tensor(const Tensor& tensor, DType dtype, CastMode mode = {},
                      const Machine& machine = host_machine());

}  // namespace sardonyx::cpu
