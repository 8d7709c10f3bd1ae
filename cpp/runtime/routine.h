// An operator graph as one kind of run uses it, with these values given and those wanted, and its plans.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "ir/operator_graph.h"
#include "runtime/plan.h"

namespace sardonyx::runtime {

class Routine {
 public:
  // The given values take the first slots of a frame, in order.
  Routine(const ir::OperatorGraph& graph, const std::vector<int>& given, const std::vector<int>& wanted);

  const ir::OperatorGraph& graph() const { return graph_; }
  // Those that the wanted values depend on, in order. Positions count in this list.
  const std::vector<const ir::OperatorNode*>& nodes() const { return nodes_; }
  const std::vector<int>& wanted() const { return wanted_; }
  const std::vector<int>& wanted_slots() const { return wanted_slots_; }  // -1 for an initializer
  int first_slot_count() const { return first_slot_count_; }
  bool is_initializer(int value) const { return graph_.initializers[value] && !is_given_[value]; }
  // The last node that reads the value; past the end for a wanted one.
  int last_use(int value) const { return last_use_[value]; }

  // Only the values that cross plans get slots. These two are for the tracer, which runs under a lock.
  int slot_for(int value);
  int slot_count() const { return slot_count_; }

  // The plans that start at a node, most recently used first; null past the last.
  std::shared_ptr<const Plan> plan(int node, size_t index) const;
  void put_first(const std::shared_ptr<const Plan>& plan);

 private:
  const ir::OperatorGraph& graph_;
  std::vector<const ir::OperatorNode*> nodes_;
  std::vector<int> wanted_;
  std::vector<int> wanted_slots_;
  std::vector<bool> is_given_;
  std::vector<int> last_use_;
  std::vector<int> slot_of_;
  int slot_count_ = 0;
  int first_slot_count_ = 0;

  mutable std::mutex mutex_;
  std::vector<std::vector<std::shared_ptr<const Plan>>> plans_;
};

}  // namespace sardonyx::runtime
