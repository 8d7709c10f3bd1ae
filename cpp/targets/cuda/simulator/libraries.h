// Plain loops in the place of cuBLASLt and cuDNN. They test how calls are put together, not the libraries.
#pragma once

#include <vector>

#include "targets/cuda/driver.h"

namespace sardonyx::cuda {

class SimulatedPlan final : public LibraryPlan {
 public:
  // TargetError for a problem that breaks the rules of problem.h.
  explicit SimulatedPlan(Problem problem);

  std::vector<Region> regions(const Work& work) const;
  void run(const Work& work) const;

 private:
  Problem problem_;
};

// Declines what the library's documentation rules out.
Planned plan_simulated(const Problem& problem);

}  // namespace sardonyx::cuda
