// Removes work without changing any result.
#include "ir/builder.h"
#include "ir/formula.h"
#include "ir/fused/rows.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

std::string identity_of(const Storage& storage) {
  if (storage.kind == Storage::Kind::Constant) return storage.constant->key();
  if (storage.kind == Storage::Kind::Index) return "index";
  if (storage.kind != Storage::Kind::Formula) return cat("%", storage.id);
  std::string text;
  for (const Scalar element : storage.elements) {
    text += element.is_static() ? cat(element.hint().bits, ",") : cat("f", element.formula()->id, ",");
  }
  return text;
}

// These widen on load, so a 16-bit float need not be cast for them first: its weights stay narrow.
void skip_widening(Node& node) {
  if (!node.as<MatMul>() && !node.as<Conv>() && !node.as<Reduce>() && !node.as<Pool>() &&
      !node.as<Softmax>() && !node.as<Normalize>()) {
    return;
  }
  for (Value& input : node.inputs) {
    const Values source = input.dtype() == DType::Float32 ? arguments_of(input, ScalarOp::Cast) : Values();
    if (!source.empty() && is_float(source[0].dtype()) && size_of(source[0].dtype()) == 2) input = source[0];
  }
}

}  // namespace

void simplify(Graph& graph) {
  std::unordered_map<std::string, Storage*> seen;
  rewrite(graph, [&](const Node& node) -> Value {
    if (!node.primitive->is_pure() || written_by(node).size() != 1) return {};
    Storage& storage = node.outputs[0].storage();
    skip_widening(*storage.producer);
    const auto [entry, is_first] = seen.try_emplace(signature_of(node, identity_of), &storage);
    return is_first ? Value() : whole_of(*entry->second);
  });
}

}  // namespace sardonyx::passes
