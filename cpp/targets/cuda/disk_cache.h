// Compiled modules on disk, found by any one of their kernels.
//
// An entry is one file with a hard link for each kernel, named by the hash of the kernel's key. It lists the
// keys in full and carries a checksum, so neither a collision nor damage gives a wrong module. Links appear
// by rename, so processes need no lock. A cache that cannot be used is skipped.
#pragma once

#include <optional>
#include <span>
#include <string>

namespace sardonyx::cuda {

class DiskCache {
 public:
  // kernels/ in $SARDONYX_CACHE_DIR, else in sardonyx/ of the user's cache folder.
  DiskCache();

  std::optional<std::string> find(const std::string& key) const;
  void store(std::span<const std::string> keys, const std::string& image) const;

 private:
  std::string path_of(const std::string& key) const;

  std::string folder_;  // empty if there is none that only this user can write
};

}  // namespace sardonyx::cuda
