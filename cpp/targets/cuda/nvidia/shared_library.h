// NVIDIA's libraries, opened on first use so that one wheel serves machines with and without them.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/error.h"

namespace sardonyx::cuda {

// The base of a table of functions. It is never closed.
class SharedLibrary {
 public:
  // Opens lib<name>.so.<major>. TargetError, which ends with `remedy`, if it or a function is missing.
  SharedLibrary(const char* name, int major, std::string remedy);

 protected:
  void* find(const char* function) const;

 private:
  std::string file_;
  std::string remedy_;
  void* handle_ = nullptr;
};

// A member of a table. The headers rename many functions to a versioned symbol, which this follows.
#define SARDONYX_QUOTED(text) #text
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name that is being declared.
#define SARDONYX_IMPORT(function) \
  decltype(&::function) function = reinterpret_cast<decltype(&::function)>(find(SARDONYX_QUOTED(function)))
// NOLINTEND(bugprone-macro-parentheses)

// The table, made on first use. No lock is held meanwhile, because finding a library may wait for Python's.
template <class Table>
const Table& loaded() {
  static std::atomic<const Table*> table;
  if (!table) {
    auto made = std::make_unique<const Table>();
    const Table* none = nullptr;
    if (table.compare_exchange_strong(none, made.get())) return *made.release();
  }
  return *table;
}

// The same for a library that we can do without: null if it cannot be had, which is found out once.
template <class Table>
const Table* loaded_if_present() {
  static std::atomic<bool> absent;
  if (absent) return nullptr;
  try {
    return &loaded<Table>();
  } catch (const Error&) {
    absent = true;
    return nullptr;
  }
}

}  // namespace sardonyx::cuda
