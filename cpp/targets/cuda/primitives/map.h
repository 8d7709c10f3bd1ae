// Elementwise work, which other primitives use too.
#pragma once

#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

// `tensors` are the program's operands, then its result.
void enqueue_map(Dispatch& dispatch, const Expression& expression, std::vector<Argument> tensors);
void enqueue_copy(Dispatch& dispatch, const Argument& from, const Argument& to);
// The argument itself if it is dense and aligned for the widest access, else a copy in scratch memory.
Argument densely(Dispatch& dispatch, const Argument& argument);

// A node's epilogue as Maps, around a library call that stores the accumulator in a tensor.
class SeparateEpilogue {
 public:
  // `narrow` is a dtype that the library can store, and it does if the epilogue starts with that cast.
  // `accumulates` is for a library that stores nothing else, but can add to what the tensor holds: a bias
  // before the cast then goes there first.
  SeparateEpilogue(const ir::Node& node, DType narrow, bool accumulates = false);

  DType dtype() const { return dtype_; }
  bool starts_with_bias() const { return bias_ >= 0; }
  // A dense tensor for the library to fill, or to add to: the node's result, if there is nothing else to do.
  Argument intermediate(const Launch& launch, Dispatch& dispatch) const;
  void finish(const Launch& launch, Dispatch& dispatch, const Argument& intermediate) const;

 private:
  bool writes_result(const Launch& launch) const;

  int bias_ = -1;  // among the operands
  DType dtype_;
  const Expression* expression_;
  bool is_copy_;
};

}  // namespace sardonyx::cuda
