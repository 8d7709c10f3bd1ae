// Removes work without changing any result.
#include "ir/formula.h"
#include "ir/fused/attention.h"
#include "ir/fused/quantized_matmul.h"
#include "ir/fused/rows.h"
#include "passes/matching.h"
#include "passes/passes.h"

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

bool widens_on_load(const Node& node, int position) {
  if (node.as<Attention>()) return position < 3;
  if (node.as<QuantizedMatMul>()) return position == 0;
  return node.as<MatMul>() || node.as<Conv>() || node.as<Reduce>() || node.as<Pool>() || node.as<Softmax>() ||
         node.as<Normalize>();
}

}  // namespace

void simplify(Graph& graph) {
  std::unordered_map<std::string, Storage*> seen;
  rewrite(graph, [&](const Node& node) {
    if (!node.primitive->is_pure() || node.written().size() != 1) return;
    Storage& storage = node.outputs[0].storage();
    const auto [entry, is_first] = seen.try_emplace(signature_of(node, identity_of), &storage);
    if (!is_first) replace(storage, whole_of(*entry->second));
  });
}

void skip_widening(Graph& graph) {
  rewrite(graph, [&](const Node& node) {
    for (int position = 0; position < std::ssize(node.inputs); ++position) {
      const Value input = node.inputs[position];
      if (!widens_on_load(node, position) || input.dtype() != DType::Float32) continue;
      const Values source = arguments_of(input, ScalarOp::Cast);
      if (!source.empty() && is_narrow_float(source[0].dtype())) graph.redirect({&node, position}, source[0]);
    }
  });
}

}  // namespace sardonyx::passes
