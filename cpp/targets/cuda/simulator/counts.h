// What has been asked of the simulated device: the costs that can be known without a GPU.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace sardonyx::cuda {

// Since the last call. docs/cuda.md says what each name counts.
std::map<std::string, int64_t> take_simulator_counts();

}  // namespace sardonyx::cuda
