// Products in which each row chooses its matrices. The rows that choose one are brought together, so that it
// is read once, and only if it is chosen.
#pragma once

#include "ops/nn/operands.h"

namespace sardonyx::ops {

class Routing {
 public:
  // For choices[M, S] among `groups`. It reads how often each is chosen, which ends the plan.
  Routing(const Node& node, Value choices, int64_t groups);

  // A row of input[M, K] for each choice, in the order of the groups: [M * S, K].
  Value dispatch(Value input) const;
  // The same for table[G, ...]: what each of those rows has chosen.
  Value chosen(Value table) const;
  // Joins function(the rows of a group, that group). Most may have no rows.
  Value by_group(Value rows, const std::function<Value(Value, int64_t)>& function) const;
  // Back in the order of the choices: [M, S, N].
  Value collect(Value rows) const;

 private:
  Value choices_;
  Value order_;
  Dims sizes_;
};

}  // namespace sardonyx::ops
