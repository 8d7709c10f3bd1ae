#include "ir/operator_graph.h"

#include <algorithm>
#include <queue>

#include "core/error.h"

namespace sardonyx::ir {
namespace {

constexpr int kOutside = -1;  // a value that no node produces

// Quantizers put each DequantizeLinear early. There a step may come between it and its reader, whose plan
// would then see floats and not codes. So it waits for its first reader, as do the views of its result.
void delay_dequantizing(std::vector<int>& order, const std::vector<OperatorNode>& nodes,
                        const std::vector<std::vector<int>>& followers) {
  constexpr std::string_view kViews[] = {"Cast", "Identity", "Reshape", "Transpose"};
  std::vector<bool> waits(nodes.size());
  for (const int i : order) {
    waits[i] = nodes[i].op_type == "DequantizeLinear" ||
               (waits[i] && std::ranges::count(kViews, nodes[i].op_type) > 0);
    for (const int follower : followers[i]) waits[follower] = waits[follower] || waits[i];
  }
  std::vector<size_t> places(nodes.size());
  for (size_t place = order.size(); place-- > 0;) {
    const int i = order[place];
    places[i] = waits[i] && !followers[i].empty() ? order.size() : place;
    for (const int follower : followers[i]) places[i] = std::min(places[i], places[follower]);
  }
  std::ranges::stable_sort(order, {}, [&](int i) { return places[i]; });
}

// Keeps the file's order wherever that is valid, since exporters choose it to keep few values alive.
std::vector<OperatorNode> sorted(std::vector<OperatorNode> nodes, const std::vector<int>& producer) {
  std::vector<int> waiting_for(nodes.size());
  std::vector<std::vector<int>> followers(nodes.size());
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    for (const int value : nodes[i].reads()) {
      if (producer[value] == kOutside) continue;
      followers[producer[value]].push_back(i);
      ++waiting_for[i];
    }
    if (waiting_for[i] == 0) ready.push(i);
  }
  std::vector<int> order;
  while (!ready.empty()) {
    const int next = ready.top();
    ready.pop();
    order.push_back(next);
    for (const int follower : followers[next]) {
      if (--waiting_for[follower] == 0) ready.push(follower);
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (waiting_for[i] > 0) fail(ErrorKind::Model, "the graph has a cycle, at or before ", nodes[i]);
  }
  delay_dequantizing(order, nodes, followers);
  std::vector<OperatorNode> in_order;
  in_order.reserve(nodes.size());
  for (const int i : order) in_order.push_back(std::move(nodes[i]));
  return in_order;
}

}  // namespace

std::string to_text(const OperatorNode& node) {
  return cat("node '", node.name, "' (", node.domain, node.domain.empty() ? "" : ".", node.op_type,
             ", opset ", node.opset, ")");
}

std::vector<int> OperatorNode::reads() const {
  std::vector<int> values = inputs;
  std::erase(values, kAbsent);
  for (const auto& capture : captures) values.push_back(capture.second);
  return values;
}

size_t OperatorNode::find_capture(const std::string& outer_name) const {
  const auto found = std::partition_point(captures.begin(), captures.end(),
                                          [&](const auto& capture) { return capture.first < outer_name; });
  require(found != captures.end() && found->first == outer_name, "nothing defines '", outer_name, "'");
  return found - captures.begin();
}

int OperatorGraphBuilder::index_of(const std::string& name) {
  if (name.empty()) return kAbsent;
  const auto [entry, is_new] = graph_.index_of.try_emplace(name, static_cast<int>(graph_.names.size()));
  if (is_new) {
    graph_.names.push_back(name);
    graph_.initializers.emplace_back();
  }
  return entry->second;
}

void OperatorGraphBuilder::add_input(const std::string& name) {
  require(!name.empty(), "a graph input has no name");
  graph_.inputs.push_back(index_of(name));
}

void OperatorGraphBuilder::add_initializer(const std::string& name,
                                           std::shared_ptr<const Constant> constant) {
  const int index = index_of(name);
  if (index != kAbsent) graph_.initializers[index] = std::move(constant);
}

void OperatorGraphBuilder::add_node(OperatorNode node, const std::vector<std::string>& inputs,
                                    const std::vector<std::string>& outputs) {
  for (const std::string& name : inputs) node.inputs.push_back(index_of(name));
  for (const std::string& name : outputs) node.outputs.push_back(index_of(name));
  for (const auto& [name, attribute] : node.attributes) {
    const auto* subgraph = std::get_if<std::shared_ptr<const OperatorGraph>>(&attribute.value);
    if (!subgraph) continue;
    for (const int inner : (*subgraph)->captures) {
      const std::string& captured = (*subgraph)->names[inner];
      node.captures.emplace_back(captured, index_of(captured));
    }
  }
  std::sort(node.captures.begin(), node.captures.end());
  node.captures.erase(std::unique(node.captures.begin(), node.captures.end()), node.captures.end());
  graph_.nodes.push_back(std::move(node));
}

void OperatorGraphBuilder::add_output(const std::string& name, DeclaredType type) {
  require(!name.empty(), "a graph output has no name");
  graph_.outputs.push_back(index_of(name));
  graph_.output_types.push_back(std::move(type));
}

std::shared_ptr<const OperatorGraph> OperatorGraphBuilder::finish(bool is_subgraph) {
  std::vector<bool> defined(graph_.names.size());
  for (const int input : graph_.inputs) {
    require(!defined[input], "the graph has two inputs named '", graph_.names[input], "'");
    defined[input] = true;
  }
  for (size_t value = 0; value < defined.size(); ++value)
    defined[value] = defined[value] || graph_.initializers[value];

  std::vector<int> producer(graph_.names.size(), kOutside);
  for (int i = 0; i < std::ssize(graph_.nodes); ++i) {
    for (const int output : graph_.nodes[i].outputs) {
      if (output == kAbsent) continue;
      require(!defined[output], graph_.nodes[i], ": its output '", graph_.names[output],
              "' is defined twice");
      defined[output] = true;
      producer[output] = i;
    }
  }
  if (is_subgraph) {
    // Before IR version 4, initializers are also listed as inputs, after the real ones.
    while (!graph_.inputs.empty() && graph_.initializers[graph_.inputs.back()]) graph_.inputs.pop_back();
    for (int value = 0; value < std::ssize(defined); ++value) {
      if (!defined[value]) graph_.captures.push_back(value);
    }
  } else {
    for (const OperatorNode& node : graph_.nodes) {
      for (const int value : node.reads()) {
        require(defined[value], node, ": nothing defines its input '", graph_.names[value], "'");
      }
    }
    for (const int output : graph_.outputs) {
      require(defined[output], "nothing defines the graph's output '", graph_.names[output], "'");
    }
  }
  graph_.nodes = sorted(std::move(graph_.nodes), producer);
  return std::make_shared<const OperatorGraph>(std::move(graph_));
}

}  // namespace sardonyx::ir
