// The primitive graph as text.
#include "core/error.h"
#include "ir/graph.h"
#include "ir/layout.h"

namespace sardonyx::ir {
namespace {

// A question mark follows each number that may differ in another run.
std::string marked(const Dims& dims) {
  std::vector<std::string> texts;
  for (const Dim dim : dims) texts.push_back(cat(dim, dim.is_static() ? "" : "?"));
  return cat(texts);
}

std::string listed(const Values& values) {
  constexpr const char* kKinds[] = {"input", "constant", "formula", "index", "%"};
  std::string text;
  for (const Value value : values) {
    if (!text.empty()) text += ", ";
    if (!value) {
      text += "_";
      continue;
    }
    const Storage& storage = value.storage();
    text +=
        cat(kKinds[static_cast<int>(storage.kind)], storage.id, ":", value.dtype(), marked(value.shape()));
    if (!is_whole(value)) text += cat("@", marked(value.strides()), "+", value.offset());
  }
  return text;
}

}  // namespace

std::string to_text(const Node& node) {
  std::string text = cat(listed(node.outputs), " = ", node.primitive->name(), "(", listed(node.inputs), ")");
  if (const std::string attributes = node.primitive->attributes(); !attributes.empty())
    text += " " + attributes;
  if (!node.sizes.empty()) text += " sizes=" + marked(node.sizes);
  if (!node.program.empty()) text += cat(" with (", listed(node.operands), ") {", node.program, "}");
  return text;
}

std::string to_text(const Graph& graph) {
  std::string text;
  for (const Node* node : graph.nodes()) text += to_text(*node) + "\n";
  return text + "return " + listed(graph.outputs()) + "\n";
}

}  // namespace sardonyx::ir
