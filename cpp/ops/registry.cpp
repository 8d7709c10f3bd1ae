// The table of lowerings, filled by each file's Family.
#include <map>

#include "ops/node.h"

namespace sardonyx::ops {
namespace {

using Key = std::pair<std::string_view, std::string_view>;

// Never destroyed: a daemon thread may be planning as the process ends.
std::map<Key, Operator>& registry() {
  static auto& operators = *new std::map<Key, Operator>;
  return operators;
}

}  // namespace

Family::Family(std::string_view domain, std::initializer_list<Operator> operators) {
  for (const Operator& entry : operators) registry().emplace(Key(domain, entry.op_type), entry);
}

const Operator* find_operator(std::string_view domain, std::string_view op_type) {
  const auto found = registry().find({domain, op_type});
  return found == registry().end() ? nullptr : &found->second;
}

std::vector<std::pair<std::string, std::string>> registered_operators() {
  std::vector<std::pair<std::string, std::string>> names;
  for (const auto& entry : registry()) names.emplace_back(entry.first);
  return names;
}

}  // namespace sardonyx::ops
