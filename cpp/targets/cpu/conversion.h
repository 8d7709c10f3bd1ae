// ONNX's Cast between real dtypes, on dense runs of elements and on whole tensors.
#pragma once

#include "targets/cpu/isa/convert.h"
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

// A dense copy of a host tensor with any strides, made by all of the machine's threads.
Tensor convert_tensor(const Tensor& tensor, DType dtype, CastMode mode = {},
                      const Machine& machine = host_machine());

}  // namespace sardonyx::cpu
