// What a kernel may know of the processor.
#pragma once

#include <memory>

#include "targets/cpu/machine/features.h"
#include "targets/cpu/machine/thread_pool.h"
#include "targets/cpu/machine/topology.h"

namespace sardonyx::cpu {

struct Machine {
  Isa isa;
  std::shared_ptr<ThreadPool> pool;
  bool may_round_factors = false;  // of float32 products, to bfloat16
  Features features = chosen_features(isa);
  Caches caches = host_topology().caches;

  int threads() const { return pool->threads(); }
};

// For work on host tensors outside any model: chosen_isa() and the default number of threads.
Machine host_machine();

}  // namespace sardonyx::cpu
