#include "passes/rewrite.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/builder.h"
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

void rewrite(Graph& graph, const std::function<Value(const Node&)>& rule) {
  Builder& builder = Builder::current();
  Values replacements(graph.storage_count());
  const auto redirect = [&](Value& value) {
    if (!value || !replacements[value.storage().id]) return;
    Value& contents = replacements[value.storage().id];
    if (const Value direct = view_through(value, contents)) {
      value = direct;
      return;
    }
    if (!is_whole(contents)) contents = copy(contents);
    value =
        graph.add_view({&contents.storage(), value.dtype(), value.shape(), value.strides(), value.offset()});
  };

  for (Node* node : std::exchange(graph.nodes, {})) {
    builder.origins = node->origins;
    for (Value& input : node->inputs) redirect(input);
    for (Value& operand : node->operands) redirect(operand);
    graph.nodes.push_back(node);
    replacements[node->outputs[0].storage().id] = rule(*node);
  }
  for (Value& output : graph.outputs) {
    const bool is_replaced = static_cast<bool>(replacements[output.storage().id]);
    redirect(output);
    if (is_replaced && !is_whole(output)) output = copy(output);
  }
}

std::vector<Storage*> written_by(const Node& node) {
  std::vector<Storage*> storages;
  for (const Value output : node.outputs) {
    if (storages.empty() || storages.back() != &output.storage()) storages.push_back(&output.storage());
  }
  return storages;
}

Value whole_of(Storage& storage) {
  return Builder::current().graph().add_view(
      {&storage, storage.dtype, storage.shape, row_major_strides(storage.shape), 0});
}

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

}  // namespace sardonyx::passes
