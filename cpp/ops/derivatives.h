// The derivatives of the scalar functions.
#pragma once

#include "ir/build.h"

namespace sardonyx::ops {

// For y = op(x...), the gradient of each argument given that of y. Absent for an argument that y does not
// change smoothly with. The floats among the values share one dtype.
ir::Values chain_rule(ScalarOp op, const ir::Values& x, ir::Value y, ir::Value gradient);

}  // namespace sardonyx::ops
