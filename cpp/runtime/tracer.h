// Lowers operators, with this run's values in hand, until the graph ends or a node needs a step.
//
// A node that needs a step (a computed size, a Loop, a sequence) always starts a plan of its own. That plan
// ends with the step; the next one lowers the node again from the same inputs, and this time the step's
// results are waiting in the frame.
#pragma once

#include "runtime/routine.h"

namespace sardonyx::passes {
struct Folder;
}

namespace sardonyx::runtime {

struct TraceOptions {
  bool optimize = true;
  DType precision = DType::Undefined;
  bool appends_in_place = false;
  bool restores_outputs = false;  // to their declared dtypes, after `precision`
  std::vector<std::string>* warnings = nullptr;
};

std::shared_ptr<Plan> trace(Routine& routine, Position start, const Frame& frame, const TraceOptions& options,
                            ops::Run& run, Target& target, Stream& stream, passes::Folder& folder);

}  // namespace sardonyx::runtime
