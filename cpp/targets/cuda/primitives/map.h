// Elementwise work, which other primitives use too.
#pragma once

#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

// `tensors` are the program's operands, then its result.
void enqueue_map(Dispatch& dispatch, const Expression& expression, std::vector<Argument> tensors);
void enqueue_copy(Dispatch& dispatch, const Argument& from, const Argument& to);
// The argument itself if it is dense and aligned for the widest access, else a copy in scratch memory.
Argument densely(Dispatch& dispatch, const Argument& argument);

// A node's epilogue as a Map, for after a library has stored the accumulator in a tensor.
class SeparateEpilogue {
 public:
  // `narrow` is a dtype that the library can store. It does if `forced`, or if the epilogue starts with that
  // cast.
  SeparateEpilogue(const ir::Node& node, DType narrow, bool forced);

  // A dense tensor for the library to fill: the node's result, if there is nothing else to do.
  Argument intermediate(const Launch& launch, Dispatch& dispatch) const;
  void finish(const Launch& launch, Dispatch& dispatch, const Argument& intermediate) const;

 private:
  bool writes_result(const Launch& launch) const;

  DType dtype_;
  const Expression* expression_;
  bool is_copy_;
};

}  // namespace sardonyx::cuda
