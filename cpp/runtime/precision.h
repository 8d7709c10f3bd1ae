// Which floats change their type on the way into a node, for `precision=` and for `convert`.
#pragma once

#include "ir/operator_graph.h"
#include "ops/node.h"

namespace sardonyx::runtime {

// The dtype in which floats of `dtype` are held. The 8-bit and smaller floats are quantization, and stay.
DType working_type(DType dtype, DType precision);

bool is_exact_input(ops::ExactInputs exact, size_t index);

// Casts a node's inputs. Shape arithmetic and the `exact` inputs are left in the model's own types.
void apply_precision(const ir::OperatorNode& node, ops::ExactInputs exact, DType precision,
                     ir::Values& inputs);

}  // namespace sardonyx::runtime
