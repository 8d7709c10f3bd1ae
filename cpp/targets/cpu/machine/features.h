// Instructions that only some processors of an instruction set have.
#pragma once

#include <string>

#include "targets/cpu/machine/isa.h"

namespace sardonyx::cpu {

// Each is a bit of a set. x86's baseline build has an exact portable twin of each, for tests.
enum Feature : uint8_t {
  kByteDots = 1,        // adds four products of uint8 and int8 to an int32: vpdpbusd, usdot
  kSignedByteDots = 2,  // the same for int8 and int8: sdot
  kBFloat16Dots = 4,    // adds two products of bfloat16 to a float32: vdpbf16ps, bfdot
};
using Features = unsigned;

// Those that this machine has at that width, or what SARDONYX_FEATURES names now. TargetError if that
// cannot run.
Features chosen_features(Isa isa);
Features possible_features(Isa isa);      // that it may name
std::string names_of(Features features);  // as SARDONYX_FEATURES lists them

}  // namespace sardonyx::cpu
