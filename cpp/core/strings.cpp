#include "core/strings.h"

#include <bit>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace sardonyx {
namespace {

struct Entry {
  std::string text;
  int64_t holders = 0;
};

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string_view, std::unique_ptr<Entry>> entries;
};

// Never destroyed: tensors may outlive static destructors.
Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

}  // namespace

std::string_view text_of(StringHandle handle) {
  return handle ? std::string_view(std::bit_cast<const Entry*>(handle)->text) : std::string_view();
}

StringHandle StringPool::intern(std::string_view text) {
  if (text.empty()) return 0;
  const std::lock_guard lock(table().mutex);
  auto found = table().entries.find(text);
  if (found == table().entries.end()) {
    auto entry = std::make_unique<Entry>(Entry{std::string(text)});
    const std::string_view key = entry->text;
    found = table().entries.emplace(key, std::move(entry)).first;
  }
  const auto handle = std::bit_cast<StringHandle>(found->second.get());
  if (held_.insert(handle).second) ++found->second->holders;
  return handle;
}

StringPool::~StringPool() {
  if (held_.empty()) return;
  const std::lock_guard lock(table().mutex);
  for (const StringHandle handle : held_) {
    auto* entry = std::bit_cast<Entry*>(handle);
    if (--entry->holders == 0) table().entries.erase(table().entries.find(entry->text));
  }
}

}  // namespace sardonyx
