// Removes the nodes that no output depends on.
#include <algorithm>

#include "passes/passes.h"

namespace sardonyx::passes {

void remove_dead_code(ir::Graph& graph) {
  std::vector<bool> needed(graph.storage_count());
  const auto mark = [&](ir::Value value) {
    if (value.storage().kind == ir::Storage::Kind::Computed) needed[value.storage().id] = true;
  };
  for (const ir::Value output : graph.outputs) mark(output);
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    ir::Node*& node = graph.nodes[i];
    if (std::any_of(node->outputs.begin(), node->outputs.end(),
                    [&](ir::Value v) { return needed[v.storage().id]; })) {
      node->for_each_read(mark);
    } else {
      node = nullptr;
    }
  }
  std::erase(graph.nodes, nullptr);
}

}  // namespace sardonyx::passes
