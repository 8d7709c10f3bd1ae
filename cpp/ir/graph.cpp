#include "ir/graph.h"

#include <algorithm>
#include <utility>

#include "ir/formula.h"
#include "ir/layout.h"

namespace sardonyx::ir {
namespace {

int read_count(const Node& node) { return static_cast<int>(node.inputs.size() + node.operands.size()); }

auto& slot(auto& node, size_t position) {
  return position < node.inputs.size() ? node.inputs[position] : node.operands[position - node.inputs.size()];
}

bool is_unread(const Node& node) {
  return std::ranges::all_of(node.outputs, [](Value output) { return output.storage().reads.empty(); });
}

}  // namespace

bool Read::operator<(const Read& other) const {
  const auto key = [](const Read& read) { return std::pair(read.node ? read.node->id : -1, read.position); };
  return key(*this) < key(other);
}

const Node* Storage::sole_reader() const {
  return !reads.empty() && reads.begin()->node == reads.rbegin()->node ? reads.begin()->node : nullptr;
}

void Node::for_each_read(const std::function<void(Value)>& visit) const {
  for (const Value input : inputs) {
    if (input) visit(input);
  }
  for (const Value operand : operands) visit(operand);
}

std::vector<Storage*> Node::written() const {
  std::vector<Storage*> storages;
  for (const Value output : outputs) {
    if (storages.empty() || storages.back() != &output.storage()) storages.push_back(&output.storage());
  }
  return storages;
}

Graph::Graph() : formulas_(std::make_unique<Formulas>()) {}
Graph::~Graph() = default;

Value Graph::value_of(Read read) const {
  return read.node ? slot(*read.node, read.position) : outputs_[read.position];
}

Value Graph::add_storage(Storage storage) {
  storage.id = static_cast<int>(storages_.size());
  Storage& added = storages_.emplace_back(std::move(storage));
  return add_view({&added, added.dtype, added.shape, row_major_strides(added.shape), 0});
}

Value Graph::add_view(View view) {
  element_count(hints(view.shape));  // refuses a shape past the limits
  return Value(&views_.emplace_back(std::move(view)));
}

const Node& Graph::append(Node node) {
  node.id = static_cast<int>(owned_nodes_.size());
  const Node& added = owned_nodes_.emplace_back(std::move(node));
  is_erased_.push_back(false);
  nodes_.push_back(&added);
  index(added);
  return added;
}

void Graph::add_output(Value value) {
  value.storage().reads.insert({nullptr, static_cast<int>(outputs_.size())});
  outputs_.push_back(value);
}

void Graph::sweep(const std::function<void(const Node&)>& visit) {
  for (const Node* node : std::exchange(nodes_, {})) {
    nodes_.push_back(node);
    const size_t appended = nodes_.size();
    visit_node(*node, visit);
    for (size_t i = appended; i < nodes_.size(); ++i) erase_if_unread(*nodes_[i]);
  }
  drop_erased();
}

void Graph::sweep_backwards(const std::function<void(const Node&)>& visit) {
  for (size_t i = nodes_.size(); i-- > 0;) visit_node(*nodes_[i], visit);
  drop_erased();
}

void Graph::redirect(Read read, Value value) {
  Value& held = read.node ? slot(owned_nodes_[read.node->id], read.position) : outputs_[read.position];
  held.storage().reads.erase(read);
  held = value;
  held.storage().reads.insert(read);
}

void Graph::update(const Node& node, Node changed) {
  ensure(!is_erased_[node.id], "an erased node is changed");
  unindex(node);
  changed.id = node.id;
  owned_nodes_[node.id] = std::move(changed);
  index(node);
}

void Graph::compact() {
  const std::deque<Storage> old_storages = std::exchange(storages_, {});
  const std::deque<View> old_views = std::exchange(views_, {});
  const std::deque<Node> old_nodes = std::exchange(owned_nodes_, {});
  is_erased_.clear();
  std::vector<Storage*> successors(old_storages.size());
  const auto carried = [&](Value value) {
    if (!value) return value;
    Storage*& storage = successors[value.storage().id];
    if (!storage) {
      storage = &storages_.emplace_back(value.storage());
      storage->id = static_cast<int>(storages_.size()) - 1;
      storage->producer = nullptr;
      storage->reads.clear();
    }
    return add_view({storage, value.dtype(), value.shape(), value.strides(), value.offset()});
  };
  for (const Node* old : std::exchange(nodes_, {})) {
    Node node = *old;
    for (Values* values : {&node.inputs, &node.operands, &node.outputs})
      std::ranges::transform(*values, values->begin(), carried);
    append(std::move(node));
  }
  for (const Value output : std::exchange(outputs_, {})) add_output(carried(output));
  for (const Storage& old : old_storages) {
    if (old.constant && !successors[old.id] && element_count(old.constant->shape()) > 1)
      replaced_constants_.push_back(old.constant);
  }
}

void Graph::absorb(const Node& reader, const Node& producer, Node merged) {
  update(reader, std::move(merged));
  ensure(!is_erased_[producer.id] && is_unread(producer), "an absorbed node has another reader: ", producer);
  erase(producer);
}

void Graph::erase(const Node& node) {
  unindex(node);
  is_erased_[node.id] = true;
}

void Graph::erase_if_unread(const Node& first) {
  for (std::vector<const Node*> candidates = {&first}; !candidates.empty();) {
    const Node& node = *candidates.back();
    candidates.pop_back();
    if (is_erased_[node.id] || !is_unread(node)) continue;
    erase(node);
    node.for_each_read([&](Value value) {
      const Storage& source = value.storage();
      if (source.producer && source.reads.empty()) candidates.push_back(source.producer);
    });
  }
}

void Graph::index(const Node& node) {
  for (int position = 0; position < read_count(node); ++position) {
    if (const Value value = slot(node, position)) value.storage().reads.insert({&node, position});
  }
  for (const Value output : node.outputs) {
    if (!output.storage().has_several_writers) output.storage().producer = &node;
  }
}

void Graph::unindex(const Node& node) {
  for (int position = 0; position < read_count(node); ++position) {
    if (const Value value = slot(node, position)) value.storage().reads.erase({&node, position});
  }
  for (const Value output : node.outputs) output.storage().producer = nullptr;
}

void Graph::visit_node(const Node& node, const std::function<void(const Node&)>& visit) {
  try {
    if (!is_erased_[node.id]) visit(node);
  } catch (Error& error) {
    if (!node.origins.empty()) error.locate(node.origins[0]);
    throw;
  }
}

void Graph::drop_erased() {
  std::erase_if(nodes_, [&](const Node* node) {
    if (is_erased_[node->id]) owned_nodes_[node->id] = {.id = node->id};
    return is_erased_[node->id];
  });
}

}  // namespace sardonyx::ir
