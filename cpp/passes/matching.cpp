#include "passes/matching.h"

#include <algorithm>
#include <cmath>

#include "ir/formula.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

std::string signature_of(const Dims& dims) {
  std::string text = "[";
  for (const Dim dim : dims) text += dim.is_static() ? cat(dim, ",") : cat("f", dim.formula()->id, ",");
  return text + "]";
}

std::string signature_of(Value view) {
  return cat(view.dtype(), signature_of(view.shape()), signature_of(view.strides()),
             signature_of(Dims{view.offset()}));
}

}  // namespace

std::string signature_of(const Node& node, const std::function<std::string(const Storage&)>& name) {
  std::string text =
      cat(node.primitive->name(), " ", node.primitive->attributes(), signature_of(node.sizes), node.program);
  for (const Values* values : {&node.inputs, &node.operands}) {
    for (const Value value : *values) {
      const std::string storage = value ? name(value.storage()) : "";
      text += value ? cat("(", storage.size(), ":", storage, signature_of(value), ")") : "()";
    }
  }
  for (const Value output : node.outputs) text += signature_of(output) + signature_of(output.storage().shape);
  return text;
}

Values arguments_of(Value x, ScalarOp op) {
  const Node* node = producer_of<Map>(x);
  if (!node || node->program.back().op != op) return {};
  Values arguments;
  for (int k = 0; k < arity(op); ++k) {
    const Instruction& leaf = node->program[node->program.back().arguments[k]];
    if (leaf.op == ScalarOp::Constant) {
      arguments.push_back(broadcast_to(scalar(leaf.constant), x.shape()));
    } else if (leaf.op == ScalarOp::Load) {
      arguments.push_back(view_through(x, node->operands[leaf.arguments[0]]));
    }
    if (std::ssize(arguments) <= k || !arguments.back()) return {};
  }
  return arguments;
}

bool is_constant(Value x, double number) {
  const auto known = uniform_constant(x);
  if (!known) return false;
  if (known->real() == number) return true;
  if (!is_float(x.dtype()) || !std::isfinite(number)) return false;
  const double rounded = convert(Number::of(number), x.dtype()).real();
  return std::abs(known->real() - rounded) <= 2e-7 * std::abs(number);
}

bool is_rounded_result(Value x) {
  const Values wide = is_narrow_float(x.dtype()) ? arguments_of(x, ScalarOp::Cast) : Values();
  const Node* source = wide.empty() ? nullptr : wide[0].storage().producer;
  return source && wide[0].dtype() == DType::Float32 &&
         source->origins.at(0) == x.storage().producer->origins.at(0);
}

Value before_cast(Value x) {
  const Values source = arguments_of(x, ScalarOp::Cast);
  return source.empty() ? x : source[0];
}

Dequantized dequantized(Value x) {
  const Values factors = x.dtype() == DType::Float32 ? arguments_of(x, ScalarOp::Multiply) : Values();
  if (factors.empty()) return {};
  const Values terms = arguments_of(factors[0], ScalarOp::Subtract);
  const Value codes = before_cast(terms.empty() ? factors[0] : terms[0]);
  if (size_of(codes.dtype()) != 1 || codes.dtype() == DType::Bool) return {};
  const auto narrow = [](Value parameter) {
    const Value source = before_cast(parameter);
    return size_of(source.dtype()) <= 2 ? source : parameter;
  };
  return {codes, narrow(factors[1]), terms.empty() ? full(x.shape(), 0, codes.dtype()) : narrow(terms[1])};
}

}  // namespace sardonyx::passes
