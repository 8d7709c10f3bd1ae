// The limit that Linux's control groups put on this process's use of cores.
#pragma once

#include <cstdint>
#include <string>

namespace sardonyx::cpu {

// The tightest quota of this process's group and those above it, rounded up to whole cores; kMaxThreads if
// there is none. `root` is the folder that holds proc/ and sys/.
int64_t cgroup_quota(const std::string& root = "");

}  // namespace sardonyx::cpu
