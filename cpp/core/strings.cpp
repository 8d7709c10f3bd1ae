#include "core/strings.h"

#include <atomic>
#include <bit>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

namespace sardonyx {

struct StringAccount {
  std::unordered_map<StringHandle, int64_t> holders;  // guarded by the table's mutex
  std::atomic<int64_t> bytes = 0;
};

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

thread_local const StringMeter* current_meter = nullptr;

Entry& entry_of(StringHandle handle) { return *std::bit_cast<Entry*>(handle); }

int64_t bytes_of(StringHandle handle) {
  constexpr size_t kBookkeeping = sizeof(Entry) + 64;  // with the table's node
  return static_cast<int64_t>(entry_of(handle).text.size() + kBookkeeping);
}

void let_go(StringHandle handle) {
  Entry& entry = entry_of(handle);
  if (--entry.holders == 0) table().entries.erase(table().entries.find(entry.text));
}

}  // namespace

std::string_view text_of(StringHandle handle) {
  return handle ? std::string_view(entry_of(handle).text) : std::string_view();
}

StringPool::StringPool() : account_(current_meter ? current_meter->account_ : nullptr) {}

StringHandle StringPool::intern(std::string_view text) {
  if (text.empty()) return 0;
  std::unique_lock lock(table().mutex);
  auto found = table().entries.find(text);
  if (found == table().entries.end()) {
    auto entry = std::make_unique<Entry>(Entry{std::string(text)});
    const std::string_view key = entry->text;
    found = table().entries.emplace(key, std::move(entry)).first;
  }
  const auto handle = std::bit_cast<StringHandle>(found->second.get());
  int64_t* const counted_holders = account_ ? &account_->holders[handle] : nullptr;
  (account_ ? counted_ : held_).push_back(handle);
  ++found->second->holders;
  if (!counted_holders || ++*counted_holders > 1) return handle;
  account_->bytes += bytes_of(handle);
  lock.unlock();
  if (current_meter && current_meter->account_ == account_) current_meter->check_();
  return handle;
}

void StringPool::hold(std::span<const StringHandle> handles) {
  const std::lock_guard lock(table().mutex);
  StringHandle previous = 0;
  for (const StringHandle handle : handles) {
    if (!handle || std::exchange(previous, handle) == handle) continue;
    if (account_ && account_->holders.contains(handle)) {
      counted_.push_back(handle);
      ++account_->holders[handle];
    } else {
      held_.push_back(handle);
    }
    ++entry_of(handle).holders;
  }
}

StringPool::~StringPool() {
  if (held_.empty() && counted_.empty()) return;
  const std::lock_guard lock(table().mutex);
  for (const StringHandle handle : counted_) {
    if (const auto found = account_->holders.find(handle); --found->second == 0) {
      account_->holders.erase(found);
      account_->bytes -= bytes_of(handle);
    }
    let_go(handle);
  }
  for (const StringHandle handle : held_) let_go(handle);
}

StringMeter::StringMeter(std::function<void()> check)
    : check_(std::move(check)),
      account_(check_ ? std::make_shared<StringAccount>() : nullptr),
      outer_(std::exchange(current_meter, this)) {}

StringMeter::~StringMeter() { current_meter = outer_; }

int64_t StringMeter::bytes() const { return account_ ? account_->bytes.load() : 0; }

}  // namespace sardonyx
