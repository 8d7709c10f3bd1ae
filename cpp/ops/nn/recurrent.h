// What the recurrent layers of every domain share.
#pragma once

#include "ir/fused/recurrent.h"
#include "ops/nn/operands.h"

namespace sardonyx::ops {

// Runs a node that has the attributes and the optional inputs of RNN, GRU or LSTM, with these weights:
// input_weights[directions, gates * hidden, input] and recurrent_weights[directions, gates * hidden, hidden].
Results recurrent_layer(const Node& node, Cell cell, Value input_weights, Value recurrent_weights);

}  // namespace sardonyx::ops
