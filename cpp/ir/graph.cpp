#include "ir/graph.h"

#include "ir/formula.h"
#include "ir/layout.h"

namespace sardonyx::ir {

void Node::for_each_read(const std::function<void(Value)>& visit) const {
  for (const Value input : inputs) {
    if (input) visit(input);
  }
  for (const Value operand : operands) visit(operand);
}

Graph::Graph() : formulas_(std::make_unique<Formulas>()) {}
Graph::~Graph() = default;

Value Graph::add_storage(Storage storage) {
  storage.id = static_cast<int>(storages_.size());
  Storage& added = storages_.emplace_back(std::move(storage));
  return add_view({&added, added.dtype, added.shape, row_major_strides(added.shape), 0});
}

Value Graph::add_view(View view) {
  element_count(hints(view.shape));  // refuses a shape past the limits
  return Value(&views_.emplace_back(std::move(view)));
}

Node* Graph::adopt(Node node) {
  Node* owned = &owned_nodes_.emplace_back(std::move(node));
  for (const Value output : owned->outputs) output.storage().producer = owned;
  return owned;
}

std::vector<int> Graph::count_reads() const {
  std::vector<int> reads(storages_.size());
  for (const Node* node : nodes) node->for_each_read([&](Value value) { ++reads[value.storage().id]; });
  for (const Value output : outputs) ++reads[output.storage().id];
  return reads;
}

}  // namespace sardonyx::ir
