// String elements are interned: a tensor holds 64-bit handles, equal exactly when the texts are, so the
// kernels that move and compare integers serve strings too.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

namespace sardonyx {

using StringHandle = uint64_t;  // 0 is the empty string

std::string_view text_of(StringHandle handle);

struct StringAccount;

// Keeps texts alive. A handle is valid while any pool holds it. One thread may use a pool at a time.
class StringPool {
 public:
  StringPool();
  StringPool(const StringPool&) = delete;
  StringPool& operator=(const StringPool&) = delete;
  ~StringPool();

  StringHandle intern(std::string_view text);
  void hold(std::span<const StringHandle> handles);  // that are valid now

 private:
  std::shared_ptr<StringAccount> account_;  // of the meter under which it was made
  std::vector<StringHandle> held_;          // with repeats
  std::vector<StringHandle> counted_;       // the same, for those that are held on the account
};

// While it lives it is this thread's meter. A text that a pool made meanwhile interns is counted, once, for
// as long as any such pool holds it. Texts from elsewhere, as of feeds and constants, are not.
class StringMeter {
 public:
  // `check` is called whenever the count has grown, and may throw. Without one, nothing is counted.
  explicit StringMeter(std::function<void()> check = {});
  StringMeter(const StringMeter&) = delete;
  StringMeter& operator=(const StringMeter&) = delete;
  ~StringMeter();

  int64_t bytes() const;

 private:
  friend class StringPool;

  std::function<void()> check_;
  std::shared_ptr<StringAccount> account_;
  const StringMeter* outer_;
};

}  // namespace sardonyx
