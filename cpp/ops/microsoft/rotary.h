// Rotary position embedding from tables of cosines and sines, as ONNX Runtime's operators take them.
#pragma once

#include "ops/microsoft/inputs.h"

namespace sardonyx::ops {

// Turns x[B, heads, S, width] by the rows at positions[B or 1, S] of two neighbouring inputs.
Value rotate_at(const Node& node, int caches_at, Value x, Value positions, bool interleaved);
// Those positions, from the input position_ids. One number is where the sequence starts.
Value token_positions(Value ids, Value x);

}  // namespace sardonyx::ops
