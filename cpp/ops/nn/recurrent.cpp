// RNN, GRU and LSTM. The inputs of all the steps are projected at once, and Recurrent does the rest.
#include "ops/nn/recurrent.h"

#include <algorithm>
#include <cctype>

namespace sardonyx::ops {
namespace {

struct KnownActivation {
  std::string_view name;
  int parameters;
  Activation defaults;
};

using Function = Activation::Kind;
constexpr KnownActivation kActivations[] = {{"sigmoid", 0, {Function::Sigmoid}},
                                            {"tanh", 0, {Function::Tanh}},
                                            {"relu", 0, {Function::Relu}},
                                            {"affine", 2, {Function::Affine, 1, 0}},
                                            {"leakyrelu", 1, {Function::LeakyRelu, 0.01F}},
                                            {"thresholdedrelu", 1, {Function::ThresholdedRelu, 1}},
                                            {"scaledtanh", 2, {Function::ScaledTanh, 1, 1}},
                                            {"hardsigmoid", 2, {Function::HardSigmoid, 0.2F, 0.5}},
                                            {"elu", 1, {Function::Elu, 1}},
                                            {"softsign", 0, {Function::Softsign}},
                                            {"softplus", 0, {Function::Softplus}}};

// Each function takes the next alpha and beta if it has them.
std::vector<Activation> read_activations(const Node& node, Cell cell, int directions) {
  const size_t count = activation_count(cell);
  std::vector<std::string> names = node.texts("activations");
  if (names.empty()) {
    for (size_t i = 0; i < count * directions; ++i)
      names.emplace_back(count > 1 && i % count == 0 ? "Sigmoid" : "Tanh");
  }
  // RNN's default is two functions, whatever the direction.
  require(names.size() == count * directions || (cell == Cell::Simple && names.size() == 2),
          "activations must have ", count * directions, " elements, got ", names);
  std::span<const double> alphas = node.reals("activation_alpha");
  std::span<const double> betas = node.reals("activation_beta");
  const auto consume = [](std::span<const double>& list, double& parameter) {
    if (list.empty()) return;
    parameter = list[0];
    list = list.subspan(1);
  };
  std::vector<Activation> activations;
  for (size_t i = 0; i < count * directions; ++i) {
    std::string name = names[i];
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    const auto* known = std::find_if(std::begin(kActivations), std::end(kActivations),
                                     [&](const KnownActivation& entry) { return entry.name == name; });
    require(known != std::end(kActivations),
            "activations must be functions that ONNX lists, such as Tanh, got '", names[i], "'");
    Activation& activation = activations.emplace_back(known->defaults);
    if (known->parameters > 0) consume(alphas, activation.alpha);
    if (known->parameters > 1) consume(betas, activation.beta);
  }
  return activations;
}

// A length that is out of range fails as an index would, on any target and without ending the plan.
Value checked_lengths(Value lengths, Dim steps) {
  if (!lengths) return lengths;
  const Value given = cast(lengths, DType::Int64);
  return take(arange(steps + 1), where(less(given, 0), given - steps - 1, given), 0);
}

}  // namespace

Results recurrent_layer(const Node& node, Cell cell, Value input_weights, Value recurrent_weights) {
  Recurrent layer;
  layer.cell = cell;
  // The default of GRU's first version is misspelled.
  if (node.text("direction") != "foward") {
    layer.direction =
        static_cast<Direction>(node.choice("direction", {"forward", "reverse", "bidirectional"}));
  }
  const int directions = layer.direction == Direction::Both ? 2 : 1;
  layer.activations = read_activations(node, cell, directions);
  layer.clip = node.real("clip", layer.clip);
  require(layer.clip >= 0, "clip must not be negative, got ", layer.clip);
  layer.coupled_gates = node.flag("input_forget");
  layer.reset_last = node.flag("linear_before_reset");

  const int64_t layout = node.integer("layout", 0);
  require(layout == 0 || layout == 1, "layout must be 0 or 1, got ", layout);
  const auto swapped = [&](Value value) { return layout == 1 ? swap_axes(value, 0, 1) : value; };
  const Value x = with_rank(node.input(0), "X", 3);
  const Dim steps = swapped(x).dim(0);
  const Dim batch = swapped(x).dim(1);
  const Dim hidden = node.has("hidden_size") ? positive_integer(node, "hidden_size")
                                             : with_rank(recurrent_weights, "R", 3).dim(2);
  const Dim gates = hidden * gate_count(cell);
  with_shape(input_weights, "W", {directions, gates, x.dim(2)});
  with_shape(recurrent_weights, "R", {directions, gates, hidden});
  const auto initial = [&](int index, std::string_view name) {
    const Dims shape = layout == 1 ? Dims{batch, directions, hidden} : Dims{directions, batch, hidden};
    const Value given = with_shape(node.optional_input(index), name, shape);
    return swapped(given ? given : full(shape, 0, x.dtype()));
  };
  RecurrentInputs inputs{
      .weights = recurrent_weights,
      .hidden = initial(5, "initial_h"),
      .lengths = checked_lengths(with_shape(node.optional_input(4), "sequence_lens", {batch}), steps)};
  if (cell == Cell::LongShortTerm) {
    inputs.memory = initial(6, "initial_c");
    inputs.extra = with_shape(node.optional_input(7), "P", {directions, hidden * 3});
  }

  Value projected = matmul(x, swap_axes(flatten(input_weights, 0, 1), 0, 1));
  if (const Value biases = with_shape(node.optional_input(3), "B", {directions, gates * 2})) {
    Value recurrent_bias = widen(slice(biases, 1, gates, gates));
    if (layer.reset_last) {
      // The reset gate scales the last gate's recurrent bias, so that one cannot be added in advance.
      inputs.extra = slice(recurrent_bias, 1, hidden * 2, hidden);
      recurrent_bias = where(less(arange(gates), hidden * 2), recurrent_bias, 0);
    }
    projected = projected + flatten(widen(slice(biases, 1, 0, gates)) + recurrent_bias, 0, 1);
  }
  inputs.gates = unflatten(swapped(projected), 2, {directions, gates});

  const Values results = recurrent(std::move(layer), inputs);
  Values outputs = {swap_axes(cast(results[0], x.dtype()), layout == 1 ? 0 : 2, 1)};
  for (size_t i = 1; i < results.size(); ++i) outputs.push_back(swapped(cast(results[i], x.dtype())));
  return outputs;
}

namespace {

template <Cell kCell>
Results layer(Node& node) {
  return recurrent_layer(node, kCell, node.input(1), node.input(2));
}

const Family kRecurrentFamily("", {{"RNN", layer<Cell::Simple>},
                                   {"GRU", layer<Cell::Gated>},
                                   {"LSTM", layer<Cell::LongShortTerm>}});

}  // namespace
}  // namespace sardonyx::ops
