// Checks a node's inputs against its schema, so that no lowering has to.
#pragma once

#include "ir/operator_graph.h"
#include "ir/value.h"

namespace sardonyx::ops {

// `stand_in` is a float dtype that may take the place of any other, or Undefined.
void check_signature(const ir::OperatorNode& node, const ir::Values& inputs, DType stand_in);

}  // namespace sardonyx::ops
