// String elements are interned: a tensor holds 64-bit handles, equal exactly when the texts are, so the
// kernels that move and compare integers serve strings too.
#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_set>

namespace sardonyx {

using StringHandle = uint64_t;  // 0 is the empty string

std::string_view text_of(StringHandle handle);

// Keeps texts alive. A handle is valid while any pool holds it. One thread may use a pool at a time.
class StringPool {
 public:
  StringPool() = default;
  StringPool(const StringPool&) = delete;
  StringPool& operator=(const StringPool&) = delete;
  ~StringPool();

  StringHandle intern(std::string_view text);

 private:
  std::unordered_set<StringHandle> held_;
};

}  // namespace sardonyx
