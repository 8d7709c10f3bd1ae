// Graph replay: a stretch of work that comes again is one launch.
//
// The first time, its steps are launched one by one. If the next has as many steps, and the same library
// plans, they are captured. From then on only the steps whose addresses or sizes have changed are updated:
// those that touch a feed or a result and, in a decoder, the growing cache.
#pragma once

#include "runtime/target.h"
#include "targets/cuda/driver.h"

namespace sardonyx::cuda {

class Recording final : public runtime::Recording {
 public:
  // If the driver refuses a graph, the steps go one by one from then on, and this returns a warning once.
  std::string submit(Queue& queue, std::span<const Work* const> stretch);

 private:
  bool fits(std::span<const Work* const> stretch) const;
  void bring_up_to_date(Queue& queue, std::span<const Work* const> stretch);

  std::vector<std::shared_ptr<LibraryPlan>> plans_;  // by step; null for a kernel
  std::vector<uint64_t> versions_;                   // of the work in the graph
  std::unique_ptr<Graph> graph_;
  bool has_failed_ = false;
};

}  // namespace sardonyx::cuda
