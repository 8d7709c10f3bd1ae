// Activation functions. Each formula runs in the compute type and rounds once.
#include "ops/activations.h"

#include <cmath>
#include <numbers>

#include "ops/node.h"

namespace sardonyx::ops {

Value softplus(Value x) { return maximum(x, 0) + map(ScalarOp::Log1p, {exp(-abs(x))}); }

Value gelu(Value x, bool by_tanh) {
  if (!by_tanh) return map(ScalarOp::Gelu, {x});
  // (1 + tanh u) / 2 is sigmoid(2u), which does not cancel for negative x.
  constexpr double kTwiceRootTwoOverPi = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * sigmoid(x * (x * x * (0.044715 * kTwiceRootTwoOverPi) + kTwiceRootTwoOverPi));
}

namespace {

template <Value (*kFormula)(Node&, Value)>
Results widened(Node& node) {
  return cast(kFormula(node, widen(node.input(0))), node.input(0).dtype());
}

Value expm1(Value x) { return map(ScalarOp::Expm1, {x}); }

Value celu(Node& node, Value x) {
  const double alpha = node.real("alpha");
  return maximum(x, 0) + minimum(expm1(x / alpha) * alpha, 0);
}
Value elu(Node& node, Value x) { return where(less(x, 0), expm1(x) * node.real("alpha"), x); }
Value selu(Node& node, Value x) { return elu(node, x) * node.real("gamma"); }
Value leaky_relu(Node& node, Value x) { return where(less(x, 0), x * node.real("alpha"), x); }
Value thresholded_relu(Node& node, Value x) { return where(greater(x, node.real("alpha")), x, 0); }
Value hard_sigmoid(Node& node, Value x) { return clamp(x * node.real("alpha") + node.real("beta"), 0, 1); }
Value hard_swish(Node&, Value x) { return x * clamp(x * (1.0 / 6) + 0.5, 0, 1); }
Value mish(Node&, Value x) { return x * tanh(softplus(x)); }
Value soft_plus(Node&, Value x) { return softplus(x); }
Value soft_sign(Node&, Value x) { return x / (abs(x) + 1); }
Value swish(Node& node, Value x) { return x * sigmoid(x * node.real("alpha")); }
Value chosen_gelu(Node& node, Value x) { return gelu(x, node.choice("approximate", {"none", "tanh"}) == 1); }

template <Value (*kGate)(Node&, Value)>
Value gated(Node& node, Value x) {
  require(x.shape() == node.input(1).shape(), "A and B must have one shape, got ", node.input(0), " and ",
          node.input(1));
  return kGate(node, x) * widen(node.input(1));
}

Results prelu(Node& node) {
  const Value x = node.input(0);
  Value slope = node.input(1);
  // Before opset 7 a list of slopes has one for each channel.
  if (node.version() < 7 && slope.rank() == 1 && x.rank() > 2 && slope.dim(0) == x.dim(1)) {
    slope = along_axis(slope, 1, x.rank());
  }
  if (slope.rank() > x.rank() && slope.size() == 1) slope = reshape(slope, {});
  return where(less(x, 0), x * broadcast_to(slope, x.shape()), x);
}

Results shrink(Node& node) {
  const Value x = node.input(0);
  const double bias = node.real("bias");
  const double threshold = node.real("lambd");
  const Value real = is_float(x.dtype()) ? widen(x) : cast(x, DType::Float64);
  // A whole bias is added to an integer exactly.
  const bool stays_integer = is_integer(x.dtype()) && std::abs(bias) < 0x1p63 && bias == std::trunc(bias);
  const Value moved = stays_integer ? x : real;
  const Term shift = stays_integer ? Term(static_cast<int64_t>(bias)) : Term(bias);
  return cast(where(less(real, -threshold), moved + shift, where(greater(real, threshold), moved - shift, 0)),
              x.dtype());
}

const Family kActivationsFamily("",
                                {
                                    {"Celu", widened<celu>},
                                    {"Elu", widened<elu>},
                                    {"GeGLU", widened<gated<chosen_gelu>>},
                                    {"Gelu", widened<chosen_gelu>},
                                    {"HardSigmoid", widened<hard_sigmoid>},
                                    {"HardSwish", widened<hard_swish>},
                                    {"LeakyRelu", widened<leaky_relu>},
                                    {"Mish", widened<mish>},
                                    {"PRelu", prelu},
                                    {"Relu", [](Node& node) -> Results { return maximum(node.input(0), 0); }},
                                    {"Selu", widened<selu>},
                                    {"Shrink", shrink},
                                    {"Softplus", widened<soft_plus>},
                                    {"Softsign", widened<soft_sign>},
                                    {"SwiGLU", widened<gated<swish>>},
                                    {"Swish", widened<swish>},
                                    {"ThresholdedRelu", widened<thresholded_relu>},
                                });

}  // namespace
}  // namespace sardonyx::ops
