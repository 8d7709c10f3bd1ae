// The cores and caches that this process has, as Linux shows them. `root` is the folder of proc/ and sys/.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sardonyx::cpu {

constexpr int kMaxThreads = 1024;

// In bytes. Where the system does not say, sizes that most processors have at least.
struct Caches {
  int64_t l1 = 32 << 10;  // for data
  int64_t l2 = 512 << 10;
  int64_t last = 16 << 20;  // shared
};

struct Topology {
  Caches caches;
  int64_t quota = kMaxThreads;  // the tightest of this process's control group and those above it, in cores
  std::string root;

  static Topology read(const std::string& root = "");
  // How many of these hardware threads are worth keeping busy: one for each core, since SMT siblings share
  // its multipliers and caches.
  int useful_threads(const std::vector<int>& processors) const;
};

const Topology& host_topology();
int available_threads();  // the hardware threads that the affinity and the quota allow
int default_threads();    // the useful ones of those

}  // namespace sardonyx::cpu
