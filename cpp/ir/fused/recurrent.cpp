#include "ir/fused/recurrent.h"

#include <cmath>

#include "ir/build.h"
#include "ir/builder.h"

namespace sardonyx::ir {
namespace {

Value activate(const Activation& function, Value x) {
  using enum Activation::Kind;
  const auto [kind, alpha, beta] = function;
  switch (kind) {
    case Sigmoid: return sigmoid(x);
    case Tanh: return tanh(x);
    case Relu: return maximum(x, 0);
    case Affine: return x * alpha + beta;
    case LeakyRelu: return where(less(x, 0), x * alpha, x);
    case ThresholdedRelu: return where(less(x, alpha), 0, x);
    case ScaledTanh: return tanh(x * beta) * alpha;
    case HardSigmoid: return clamp(x * alpha + beta, 0, 1);
    case Elu: return where(less(x, 0), map(ScalarOp::Expm1, {x}) * alpha, x);
    case Softsign: return x / (abs(x) + 1);
    case Softplus: break;
  }
  return maximum(x, 0) + map(ScalarOp::Log1p, {exp(-abs(x))});
}

struct State {
  Value hidden;
  Value memory;
};

// One direction of a layer.
struct Pass {
  const Recurrent& layer;
  const Activation* activations;
  Value weights;  // [H, G * H]
  Value extra;

  Value part(Value all, int gate, int count = 1) const {
    return slice(all, -1, weights.dim(0) * gate, weights.dim(0) * count);
  }
  Value gate(int function, Value x) const {
    return activate(activations[function], std::isinf(layer.clip) ? x : clamp(x, -layer.clip, layer.clip));
  }

  State gated_step(Value input, Value hidden) const {
    const Value product = matmul(hidden, layer.reset_last ? weights : part(weights, 0, 2));
    const Value update = gate(0, part(input, 0) + part(product, 0));
    const Value reset = gate(0, part(input, 1) + part(product, 1));
    const Value carried = !layer.reset_last ? matmul(reset * hidden, part(weights, 2))
                                            : reset * (extra ? part(product, 2) + extra : part(product, 2));
    return {(1.0 - update) * gate(1, part(input, 2) + carried) + update * hidden};
  }

  State step(Value input, const State& state) const {
    if (layer.cell == Cell::Gated) return gated_step(input, state.hidden);
    const Value sums = input + matmul(state.hidden, weights);
    if (layer.cell == Cell::Simple) return {gate(0, sums)};
    const auto peeping = [&](int index, Value memory) {
      return gate(0, extra ? part(sums, index) + part(extra, index) * memory : part(sums, index));
    };
    const Value admitted = peeping(0, state.memory);
    const Value kept = layer.coupled_gates ? 1.0 - admitted : peeping(2, state.memory);
    const Value memory = kept * state.memory + admitted * gate(1, part(sums, 3));
    return {peeping(1, memory) * activate(activations[2], memory), memory};
  }
};

Values unroll_steps(const Recurrent& layer, const RecurrentInputs& inputs) {
  const int64_t steps = inputs.hidden.size() == 0 ? 0 : inputs.gates.dim(0).pin();
  Values sequences, hidden, memory;
  for (int64_t direction = 0; direction < inputs.weights.dim(0).pin(); ++direction) {
    const auto own = [&](Value both) { return both ? select(both, 0, direction) : both; };
    const Pass pass{layer, &layer.activations[direction * activation_count(layer.cell)],
                    swap_axes(own(inputs.weights), 0, 1), own(inputs.extra)};
    State state{own(inputs.hidden), own(inputs.memory)};
    Values outputs(steps);
    for (int64_t turn = 0; turn < steps; ++turn) {
      const int64_t time = layer.runs_backward(direction) ? steps - 1 - turn : turn;
      State next = pass.step(select(select(inputs.gates, 0, time), 1, direction), state);
      outputs[time] = next.hidden;
      if (inputs.lengths) {
        const Value running = unsqueeze(less(time, inputs.lengths), 1);
        outputs[time] = where(running, next.hidden, 0);
        next = {where(running, next.hidden, state.hidden),
                next.memory ? where(running, next.memory, state.memory) : Value()};
      }
      state = next;
    }
    const Dims shape = {inputs.gates.dim(0), state.hidden.dim(0), state.hidden.dim(1)};
    sequences.push_back(steps > 0 ? stack(outputs, 0) : full(shape, 0, state.hidden.dtype()));
    hidden.push_back(state.hidden);
    memory.push_back(state.memory);
  }
  Values results = {stack(sequences, 2), stack(hidden, 0)};
  if (inputs.memory) results.push_back(stack(memory, 0));
  return results;
}

}  // namespace

std::string Recurrent::attributes() const {
  constexpr std::string_view kCells[] = {"RNN", "GRU", "LSTM"};
  constexpr std::string_view kDirections[] = {"forward", "reverse", "bidirectional"};
  std::string text = cat(kCells[static_cast<int>(cell)], " ", kDirections[static_cast<int>(direction)],
                         " clip=", clip, coupled_gates ? " coupled" : "", reset_last ? " reset_last" : "");
  for (const auto [kind, alpha, beta] : activations)
    text += cat(" f", static_cast<int>(kind), "(", alpha, ",", beta, ")");
  return text;
}

Values recurrent(Recurrent layer, RecurrentInputs inputs) {
  const DType dtype = inputs.gates.dtype();
  for (Value* value : {&inputs.hidden, &inputs.memory, &inputs.extra}) {
    if (*value) *value = cast(*value, dtype);
  }
  const Values operands = {inputs.gates,  inputs.weights, inputs.hidden,
                           inputs.memory, inputs.extra,   inputs.lengths};
  Builder& builder = Builder::current();
  if (!builder.accepts(layer, operands)) return unroll_steps(layer, inputs);
  const Dims& state = inputs.hidden.shape();
  Values outputs = {builder.result(dtype, {inputs.gates.dim(0), state[1], state[0], state[2]}),
                    builder.result(dtype, state)};
  if (inputs.memory) outputs.push_back(builder.result(dtype, state));
  builder.emit(
      {.primitive = std::make_shared<Recurrent>(std::move(layer)), .inputs = operands, .outputs = outputs});
  return outputs;
}

}  // namespace sardonyx::ir
