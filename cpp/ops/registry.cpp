// The table of lowerings, filled by each file's Family.
#include <map>

#include "ops/vendor.h"

namespace sardonyx::ops {
namespace {

using Key = std::pair<std::string_view, std::string_view>;

// Never destroyed: a daemon thread may be planning as the process ends.
std::map<Key, Operator>& registry() {
  static auto& operators = *new std::map<Key, Operator>;
  return operators;
}

std::map<Key, VendorOperator>& vendor_registry() {
  static auto& operators = *new std::map<Key, VendorOperator>;
  return operators;
}

}  // namespace

AttributeSchemas operator+(AttributeSchemas common, const AttributeSchemas& more) {
  common.insert(common.end(), more.begin(), more.end());
  return common;
}

VendorFamily::VendorFamily(std::string_view domain, std::initializer_list<VendorOperator> operators) {
  for (const VendorOperator& entry : operators) {
    registry().emplace(Key(domain, entry.op_type), Operator{entry.op_type, entry.lower, entry.exact_inputs});
    vendor_registry().emplace(Key(domain, entry.op_type), entry);
  }
}

const VendorOperator* find_vendor_operator(std::string_view domain, std::string_view op_type) {
  const auto found = vendor_registry().find({domain, op_type});
  return found == vendor_registry().end() ? nullptr : &found->second;
}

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
