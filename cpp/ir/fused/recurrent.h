// Recurrent: the steps of an RNN, GRU or LSTM layer whose input has been projected. A target may decline it.
#pragma once

#include <limits>

#include "ir/fused/recurrent_cell.h"
#include "ir/graph.h"

namespace sardonyx::ir {

enum class Direction : uint8_t { Forward, Reverse, Both };

// For T steps, a batch of B, D directions, H units and G gates. In the order of the primitive's inputs, where
// all but the weights and the lengths are in compute_type.
struct RecurrentInputs {
  Value gates;    // [T, B, D, G * H]: the projected input, and the biases
  Value weights;  // [D, G * H, H]
  Value hidden;   // [D, B, H]
  Value memory;   // [D, B, H], for an LSTM alone
  // May be absent. An LSTM's peepholes [D, 3 * H]; with `reset_last`, the candidate's recurrent bias [D, H].
  Value extra;
  Value lengths;  // may be absent: int64[B], from 0 to T
};

// outputs: every hidden state [T, B, D, H], zero past a row's length; the last one [D, B, H]; and an LSTM's
// last memory. A row that runs in reverse starts at its own last step.
struct Recurrent final : Primitive {
  Cell cell = Cell::Simple;
  Direction direction = Direction::Forward;
  std::vector<Activation> activations;                    // activation_count(cell) for each direction
  double clip = std::numeric_limits<double>::infinity();  // bounds each gate before its activation
  bool coupled_gates = false;                             // LSTM: the forget gate is 1 - the input gate
  bool reset_last = false;  // GRU: the reset gate scales the product, not the state

  bool runs_backward(int64_t index) const { return direction == Direction::Reverse || index == 1; }
  std::string_view name() const override { return "Recurrent"; }
  std::string attributes() const override;
};

// Emits the primitive or, where the target declines it, every step in turn.
Values recurrent(Recurrent layer, RecurrentInputs inputs);

}  // namespace sardonyx::ir
