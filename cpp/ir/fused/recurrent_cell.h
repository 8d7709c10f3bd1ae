// The kinds of recurrent cell and of activation, which kernels share with the primitive. No includes.
#pragma once

namespace sardonyx::ir {

// The gates are in ONNX's order: update, reset, candidate; and input, output, forget, candidate.
enum class Cell : unsigned char { Simple, Gated, LongShortTerm };

static constexpr int gate_count(Cell cell) { return cell == Cell::Simple ? 1 : cell == Cell::Gated ? 3 : 4; }
// For each direction: that of the gates, of the candidate, and of the memory on its way out.
static constexpr int activation_count(Cell cell) { return static_cast<int>(cell) + 1; }

// As the documentation of ONNX's LSTM defines them.
struct Activation {
  enum class Kind : unsigned char {
    Sigmoid,
    Tanh,
    Relu,
    Affine,
    LeakyRelu,
    ThresholdedRelu,
    ScaledTanh,
    HardSigmoid,
    Elu,
    Softsign,
    Softplus
  };
  Kind kind;
  double alpha = 0;
  double beta = 0;
};

}  // namespace sardonyx::ir
