#include "runtime/routine.h"

#include <algorithm>

namespace sardonyx::runtime {
namespace {

// Real models need a handful; one that pins a size which keeps changing must not grow for ever.
constexpr size_t kMaxPlansPerNode = 32;

}  // namespace

Routine::Routine(const ir::OperatorGraph& graph, const std::vector<int>& given,
                 const std::vector<int>& wanted)
    : graph_(graph),
      wanted_(wanted),
      is_given_(graph.names.size()),
      last_use_(graph.names.size(), -1),
      slot_of_(graph.names.size(), -1) {
  std::vector<bool> needed(graph.names.size());
  for (const int value : wanted) needed[value] = true;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const ir::OperatorNode& node = graph.nodes[i];
    if (std::none_of(node.outputs.begin(), node.outputs.end(),
                     [&](int v) { return v != ir::kAbsent && needed[v]; }))
      continue;
    nodes_.push_back(&node);
    for (const int value : node.reads()) needed[value] = true;
  }
  std::reverse(nodes_.begin(), nodes_.end());
  plans_.resize(nodes_.size());

  for (int i = 0; i < std::ssize(nodes_); ++i) {
    for (const int value : nodes_[i]->reads()) last_use_[value] = i;
  }
  for (const int value : given) {
    is_given_[value] = true;
    slot_for(value);
  }
  for (const int value : wanted) {
    last_use_[value] = static_cast<int>(nodes_.size());
    wanted_slots_.push_back(is_initializer(value) ? -1 : slot_for(value));
  }
  first_slot_count_ = slot_count_;
}

int Routine::slot_for(int value) {
  if (slot_of_[value] < 0) slot_of_[value] = slot_count_++;
  return slot_of_[value];
}

std::shared_ptr<const Plan> Routine::plan(int node, size_t index) const {
  const std::lock_guard lock(mutex_);
  return index < plans_[node].size() ? plans_[node][index] : nullptr;
}

void Routine::put_first(const std::shared_ptr<const Plan>& plan) {
  const std::lock_guard lock(mutex_);
  auto& plans = plans_[plan->start.node];
  std::erase(plans, plan);
  plans.insert(plans.begin(), plan);
  if (plans.size() > kMaxPlansPerNode) plans.pop_back();
}

}  // namespace sardonyx::runtime
