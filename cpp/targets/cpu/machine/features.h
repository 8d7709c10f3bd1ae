// Instructions that only some processors of an instruction set have.
#pragma once

#include "targets/cpu/machine/isa.h"

namespace sardonyx::cpu {

// Each is a bit of a set. The baseline build has an exact portable twin of each, for tests.
enum Feature : uint8_t {
  kByteDots = 1,  // adds four products of uint8 and int8 to an int32: VNNI
};
using Features = unsigned;

// Those that this machine has at that width, or what SARDONYX_FEATURES names now. TargetError if that
// cannot run.
Features chosen_features(Isa isa);

}  // namespace sardonyx::cpu
