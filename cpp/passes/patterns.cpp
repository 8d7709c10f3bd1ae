// Normalization as exporters spell it out, and the pass that tries every pattern. A spelling stands for its
// operator, so in a 16-bit type too it rounds once: step by step, the squares overflow.
#include "ir/builder.h"
#include "ir/fused/attention.h"
#include "ir/fused/rows.h"
#include "passes/matching.h"
#include "passes/passes.h"

namespace sardonyx::passes {

using namespace ir;
using enum ScalarOp;

namespace {

// The input of the mean over trailing axes that `mean` broadcasts back along them, and how many they are.
std::pair<Value, int> averaged(Value mean) {
  if (const Values wide = arguments_of(mean, Cast); !wide.empty() && size_of(mean.dtype()) == 2)
    mean = wide[0];
  const Node* node = producer_of<Reduce>(mean);
  if (!node || node->as<Reduce>()->op != Reduction::Mean) return {};
  const Value input = node->inputs[0];
  Value expected = node->outputs[0];
  while (expected.rank() < input.rank()) expected = unsqueeze(expected, -1);
  if (!same(input.shape(), mean.shape()) || !same(broadcast_to(expected, input.shape()), mean)) return {};
  return {input, node->as<Reduce>()->axes};
}

// The result of deviation / root, if root is sqrt(mean(deviation^2) + epsilon).
Value normalized(Value deviation, Value root) {
  const Values radicand = arguments_of(root, Sqrt);
  if (radicand.empty()) return {};
  return either_order(radicand[0], Add, [&](Value variance, Value offset) -> Value {
    const auto epsilon = uniform_constant(offset);
    const auto [squares, axes] = averaged(variance);
    const Values factors = epsilon && squares ? arguments_of(squares, Multiply) : Values();
    if (factors.empty() || !same(factors[0], deviation) || !same(factors[1], deviation)) return {};
    if (!Builder::current().accepts(Normalize(), {deviation})) return {};

    if (const Values terms = arguments_of(deviation, Subtract); !terms.empty()) {
      const auto [source, centered_axes] = averaged(terms[1]);
      if (source && centered_axes == axes && same(source, terms[0]))
        return cast(normalize(source, -axes, epsilon->real()), deviation.dtype());
    }
    return cast(normalize(deviation, -axes, epsilon->real(), /*center=*/false), deviation.dtype());
  });
}

Value match_normalization(const Node& node) {
  const Value result = node.outputs[0];
  if (!is_float(result.dtype())) return {};
  if (const Values quotient = arguments_of(result, Divide); !quotient.empty()) {
    return normalized(quotient[0], quotient[1]);
  }
  return either_order(result, Multiply, [](Value deviation, Value reciprocal) {
    const Values quotient = arguments_of(reciprocal, Divide);
    const auto numerator = quotient.empty() ? std::nullopt : uniform_constant(quotient[0]);
    return numerator && numerator->real() == 1 ? normalized(deviation, quotient[1]) : Value();
  });
}

// A 16-bit float that is widened and narrowed again, as transformers' softmax is exported.
Value before_round_trip(Value x) {
  const Values wide = size_of(x.dtype()) == 2 && is_float(x.dtype()) ? arguments_of(x, Cast) : Values();
  if (wide.empty() || wide[0].dtype() != DType::Float32) return {};
  const Value narrow = before_cast(wide[0]);
  return narrow.dtype() == x.dtype() ? narrow : Value();
}

Value match(const Node& node) {
  if (node.as<MatMul>() || node.as<Conv>() || node.as<Gather>()) {
    if (const Value quantized = match_quantized(node)) return quantized;
  }
  if (node.as<Map>() || node.as<Pool>() || node.as<Reduce>()) {
    if (const Value codes = match_codes(node)) return codes;
  }
  if (node.as<MatMul>()) return match_attention(node);
  // A copy that made some view dense is idle once a pattern has produced it that way.
  if (node.as<Copy>() && node.inputs.size() == 1 && is_whole(node.inputs[0]) && is_whole(node.outputs[0])) {
    return try_reshape(node.inputs[0], node.outputs[0].storage().shape);
  }
  if (node.as<Copy>()) return match_rotation(node);
  if (!node.as<Map>()) return {};
  if (const Value narrow = before_round_trip(node.outputs[0])) return narrow;
  // Rounding follows Attention's layout, so that it can be the epilogue.
  if (const Values wide = arguments_of(node.outputs[0], Cast);
      !wide.empty() && producer_of<Attention>(wide[0]))
    return cast(wide[0], node.outputs[0].dtype(), node.program.back().mode);
  if (const Value gelu = match_gelu(node)) return gelu;
  if (const Value silu = match_silu(node)) return silu;
  if (const Value softmax = match_softmax(node)) return softmax;
  return match_normalization(node);
}

}  // namespace

void recognize_patterns(Graph& graph) {
  rewrite(graph, [](const Node& node) {
    if (const Value found = match(node)) replace(node.outputs[0].storage(), found);
  });
}

}  // namespace sardonyx::passes
