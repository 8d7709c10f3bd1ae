// How many cores this process may keep busy.
#include "targets/cpu/cores.h"

#include <sched.h>

#include <fstream>
#include <string>
#include <thread>

#include "targets/cpu/thread_pool.h"

namespace sardonyx::cpu {
namespace {

// A group's quota in whole cores. Without a limit, version 2 writes "max" and version 1 writes -1.
int64_t quota_of(const std::string& root, const std::string& group) {
  int64_t quota = 0, period = 0;
  if (std::ifstream both(root + "/sys/fs/cgroup" + group + "/cpu.max"); both) {
    both >> quota >> period;
  } else {
    std::ifstream(root + "/sys/fs/cgroup/cpu" + group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(root + "/sys/fs/cgroup/cpu" + group + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : kMaxThreads;
}

}  // namespace

int64_t cgroup_quota(const std::string& root) {
  int64_t cores = std::min<int64_t>(quota_of(root, ""), kMaxThreads);
  std::ifstream memberships(root + "/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const size_t path = line.find(":/");
    const bool governs_cpu = line.starts_with("0::") || line.find("cpu,") < path || line.find("cpu:") < path;
    if (path == std::string::npos || !governs_cpu) continue;
    for (std::string group = line.substr(path + 1); group.size() > 1; group.resize(group.rfind('/'))) {
      cores = std::min(cores, quota_of(root, group));
    }
  }
  return cores;
}

int available_threads() {
  static const int64_t quota = cgroup_quota();
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    return static_cast<int>(std::clamp<int64_t>(CPU_COUNT(&allowed), 1, quota));
  }
#endif
  return static_cast<int>(std::clamp<int64_t>(std::thread::hardware_concurrency(), 1, quota));
}

}  // namespace sardonyx::cpu
