// Which instruction sets the kernels' tests run on.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "targets/cpu/machine/features.h"
#include "testing.h"

namespace sardonyx::cpu {

// All that this machine has, or only the one that SARDONYX_ISA names.
inline std::vector<Isa> instruction_sets() {
  if (const char* setting = std::getenv("SARDONYX_ISA"); setting && *setting) return {chosen_isa()};
  std::vector<Isa> sets{Isa::Baseline, Isa::Avx2, Isa::Avx512};
  sets.resize(static_cast<size_t>(best_isa()) + 1);
  return sets;
}

// Sets a variable of the environment for as long as it lives.
class Setting {
 public:
  Setting(const char* variable, const std::string& value) : variable_(variable) {
    if (const char* setting = std::getenv(variable)) before_ = setting;
    setenv(variable, value.c_str(), 1);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { setenv(variable_, before_.c_str(), 1); }

 private:
  const char* variable_;
  std::string before_;
};

// Calls `body` with each of instruction_sets() chosen, once for none of `features` and once for each of them
// that can run there, as an instruction or as its twin.
template <class Body>
void on_each_machine(Features features, const Body& body) {
  for (const Isa isa : instruction_sets()) {
    const Setting set("SARDONYX_ISA", name_of(isa));
    for (const Features one : std::initializer_list<Features>{0, kByteDots, kSignedByteDots, kBFloat16Dots}) {
      if (one & ~(features & possible_features(isa))) continue;
      const Setting chosen("SARDONYX_FEATURES", one ? names_of(one) : "none");
      INFO(std::string(name_of(isa)) + " " + names_of(one));
      body(isa);
    }
  }
}

}  // namespace sardonyx::cpu
