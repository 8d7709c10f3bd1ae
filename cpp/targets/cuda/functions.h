// The kernels that are loaded on one device: found in memory, else on disk, else compiled.
#pragma once

#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "targets/cuda/disk_cache.h"
#include "targets/cuda/driver.h"
#include "targets/cuda/source.h"

namespace sardonyx::cuda {

class Functions {
 public:
  explicit Functions(Driver& driver) : driver_(driver) {}

  void* find(const std::string& type) const;  // null if it is not loaded
  // Those that must be compiled are compiled together, which costs much less than one by one.
  void load(std::vector<Instance> instances);

 private:
  std::string key_of(const Instance& instance) const;
  std::string compile(std::span<const Instance> instances, const DiskCache& cache) const;
  void adopt(const Instance& instance, const std::string& image);

  Driver& driver_;
  Sources sources_;
  std::mutex loading_;
  std::unordered_map<uint64_t, void*> modules_;  // by the hash of the image
  mutable std::shared_mutex mutex_;              // of functions_
  std::unordered_map<std::string, void*> functions_;
};

}  // namespace sardonyx::cuda
