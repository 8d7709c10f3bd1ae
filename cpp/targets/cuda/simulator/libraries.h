// Plain loops in the place of cuBLASLt and cuDNN. They test how calls are put together, not the libraries.
#pragma once

#include <vector>

#include "targets/cuda/driver.h"

namespace sardonyx::cuda {

// Each raises TargetError for arguments that the library's documentation rules out, and returns the device
// memory that the call touches.
std::vector<Region> check_call(const Gemm& gemm);
std::vector<Region> check_call(const Convolution& convolution);

void simulate_call(const Gemm& gemm);
void simulate_call(const Convolution& convolution);

}  // namespace sardonyx::cuda
