#include "targets/cpu/machine/topology.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>
#include <thread>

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

std::string folder_of(const std::string& root, int processor) {
  return root + "/sys/devices/system/cpu/cpu" + std::to_string(processor);
}

Caches caches_of(const std::string& processor) {
  Caches caches;
  for (int index = 0;; ++index) {
    const std::string folder = processor + "/cache/index" + std::to_string(index);
    int64_t level = 0, kilobytes = 0;
    std::string type;
    if (!(std::ifstream(folder + "/level") >> level)) return caches;
    std::ifstream(folder + "/type") >> type;
    std::ifstream(folder + "/size") >> kilobytes;
    if (type == "Instruction" || kilobytes <= 0) continue;
    (level == 1 ? caches.l1 : level == 2 ? caches.l2 : caches.last) = kilobytes << 10;
  }
}

std::vector<int> allowed_processors() {
  std::vector<int> processors;
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    for (int i = 0; i < CPU_SETSIZE; ++i) {
      if (CPU_ISSET(i, &allowed)) processors.push_back(i);
    }
    return processors;
  }
#endif
  processors.resize(std::max(std::thread::hardware_concurrency(), 1u));
  std::iota(processors.begin(), processors.end(), 0);
  return processors;
}

}  // namespace

Topology Topology::read(const std::string& root) {
  return {caches_of(folder_of(root, 0)), cgroup_quota(root), root};
}

int Topology::useful_threads(const std::vector<int>& processors) const {
  std::set<int> cores;  // each by its first thread
  for (int processor : processors) {
    std::ifstream(folder_of(root, processor) + "/topology/thread_siblings_list") >> processor;
    cores.insert(processor);
  }
  return static_cast<int>(std::clamp<int64_t>(std::ssize(cores), 1, quota));
}

const Topology& host_topology() {
  static const auto* const topology = new Topology(Topology::read());
  return *topology;
}

int available_threads() {
  return static_cast<int>(std::clamp<int64_t>(std::ssize(allowed_processors()), 1, host_topology().quota));
}

int default_threads() { return host_topology().useful_threads(allowed_processors()); }

}  // namespace sardonyx::cpu
