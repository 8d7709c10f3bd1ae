// Which instruction sets the kernels' tests run on.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "targets/cpu/machine/isa.h"

namespace sardonyx::cpu {

// All that this machine has, or only the one that SARDONYX_ISA names.
inline std::vector<Isa> instruction_sets() {
  if (const char* setting = std::getenv("SARDONYX_ISA"); setting && *setting) return {chosen_isa()};
  std::vector<Isa> sets{Isa::Baseline, Isa::Avx2, Isa::Avx512};
  sets.resize(static_cast<size_t>(best_isa()) + 1);
  return sets;
}

// Sets SARDONYX_ISA for as long as it lives.
class IsaSetting {
 public:
  explicit IsaSetting(const char* name) {
    if (const char* setting = std::getenv("SARDONYX_ISA")) before_ = setting;
    setenv("SARDONYX_ISA", name, 1);
  }
  IsaSetting(const IsaSetting&) = delete;
  IsaSetting& operator=(const IsaSetting&) = delete;
  ~IsaSetting() { setenv("SARDONYX_ISA", before_.c_str(), 1); }

 private:
  std::string before_;
};

}  // namespace sardonyx::cpu
