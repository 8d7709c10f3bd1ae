// Elementwise work, which other primitives use too.
#pragma once

#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

// `tensors` are the program's operands, then its result.
void enqueue_map(Dispatch& dispatch, const Expression& expression, std::vector<Argument> tensors);
void enqueue_copy(Dispatch& dispatch, const Argument& from, const Argument& to);
// The argument itself if it is dense, aligned for the widest access and of the dtype, if one is given. Else
// such a copy in scratch memory.
Argument densely(Dispatch& dispatch, const Argument& argument, DType dtype = DType::Undefined);

}  // namespace sardonyx::cuda
