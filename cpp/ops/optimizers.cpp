// One step of a training optimiser, for each of several tensors.
#include "ops/elements.h"
#include "ops/node.h"

namespace sardonyx::ops {
namespace {

// Given the learning rate, a tensor, its regularized gradient and its state: the new tensor and state.
using Update = std::function<Values(Value rate, Value x, Value gradient, const Values& state)>;

Value learning_rate(const Node& node) { return cast(only_element(node.input(0), "R"), DType::Float64); }
Value update_count(const Node& node) { return cast(only_element(node.input(1), "T"), DType::Float64); }

// Inputs after the first two, and outputs, are grouped by role: all tensors, then all gradients, and so on.
Values update_each(const Node& node, Value rate, int state_size, const Update& update) {
  const int roles = 2 + state_size, given = static_cast<int>(node.inputs().size()) - 2, count = given / roles;
  require(count > 0 && count * roles == given, "expected ", roles, " inputs for each tensor, got ", given);
  Values results((1 + state_size) * count);
  for (int i = 0; i < count; ++i) {
    const Value x = widen(node.input(2 + i));
    const auto input = [&](int role) { return cast(node.input(2 + role * count + i), x.dtype()); };
    Values state;
    for (int role = 2; role < roles; ++role) state.push_back(input(role));
    const Value gradient = node.real("norm_coefficient") * x + input(1);
    const Values updated = update(cast(rate, x.dtype()), x, gradient, state);
    for (int role = 0; role <= state_size; ++role) {
      results[role * count + i] = cast(updated[role], node.input(2 + i).dtype());
    }
  }
  return results;
}

Results adagrad(Node& node) {
  const Value decayed = learning_rate(node) / (1 + update_count(node) * node.real("decay_factor"));
  return update_each(node, decayed, 1, [&](Value rate, Value x, Value gradient, const Values& state) {
    const Value squares = state[0] + gradient * gradient;
    return Values{x - rate * gradient / (sqrt(squares) + node.real("epsilon")), squares};
  });
}

Results adam(Node& node) {
  const double alpha = node.real("alpha"), beta = node.real("beta");
  const Value count = update_count(node);
  const Value correction =
      where(greater(count, 0), sqrt(1 - power(beta, count)) / (1 - power(alpha, count)), 1);
  const auto update = [&](Value rate, Value x, Value gradient, const Values& state) {
    const Value mean = alpha * state[0] + (1 - alpha) * gradient;
    const Value squares = beta * state[1] + (1 - beta) * gradient * gradient;
    const Value moved = x - rate * mean / (sqrt(squares) + node.real("epsilon"));
    return Values{(1 - node.real("norm_coefficient_post")) * moved, mean, squares};
  };
  return update_each(node, learning_rate(node) * correction, 2, update);
}

Results momentum(Node& node) {
  const bool nesterov = node.choice("mode", {"standard", "nesterov"}) == 1;
  const double alpha = node.real("alpha");
  const Value beta = where(greater(update_count(node), 0), scalar(node.real("beta"), DType::Float64), 1);
  return update_each(
      node, learning_rate(node), 1, [&](Value rate, Value x, Value gradient, const Values& state) {
        const Value velocity = alpha * state[0] + cast(beta, x.dtype()) * gradient;
        return Values{x - rate * (nesterov ? gradient + alpha * velocity : velocity), velocity};
      });
}

const Family kOptimizersFamily("ai.onnx.preview.training", {
                                                               {"Adagrad", adagrad, 0b1},
                                                               {"Adam", adam, 0b1},
                                                               {"Momentum", momentum, 0b1},
                                                           });

}  // namespace
}  // namespace sardonyx::ops
