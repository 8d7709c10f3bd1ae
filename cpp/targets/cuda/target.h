// The CUDA target, over any driver.
#pragma once

#include "runtime/target.h"
#include "targets/cuda/gpu.h"

namespace sardonyx::cuda {

// `describe` says what the devices are, and `open` gives one. Each raises TargetError with what is missing.
runtime::TargetRegistration register_target(const std::string& name, std::string (*describe)(),
                                            Gpu& (*open)(int index));

}  // namespace sardonyx::cuda
