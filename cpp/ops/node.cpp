#include "ops/node.h"

#include <algorithm>

#include "ir/operator_graph.h"

namespace sardonyx::ops {
namespace {

// Null if the attribute is missing.
template <class T>
const T* find(const OperatorNode& node, std::string_view name, std::string_view expected) {
  const auto entry = node.attributes.find(name);
  if (entry == node.attributes.end()) return nullptr;
  entry->second.was_read = true;
  const T* value = std::get_if<T>(&entry->second.value);
  require(value != nullptr, "attribute '", name, "' must be ", expected);
  return value;
}

template <class T>
const T& required(const OperatorNode& node, std::string_view name, std::string_view expected) {
  const T* value = find<T>(node, name, expected);
  if (!value) fail(ErrorKind::Model, "attribute '", name, "' is missing");
  return *value;
}

template <class T>
const std::vector<T>& list(const OperatorNode& node, std::string_view name, std::string_view expected) {
  static const auto& kEmpty = *new std::vector<T>;
  const auto* value = find<std::vector<T>>(node, name, expected);
  return value ? *value : kEmpty;
}

}  // namespace

std::string_view Declaration::op_type() const { return node_.op_type; }
int Declaration::version() const { return node_.version; }
bool Declaration::has_input(int index) const {
  return index < std::ssize(node_.inputs) && node_.inputs[index] != kAbsent;
}
int Declaration::output_count() const { return static_cast<int>(node_.outputs.size()); }
bool Declaration::wants(int output) const {
  return output < output_count() && node_.outputs[output] != kAbsent;
}

Value Node::optional_input(int index) const { return index < std::ssize(inputs_) ? inputs_[index] : Value(); }

Value Node::input(int index) const {
  const Value value = optional_input(index);
  require(static_cast<bool>(value), "input ", index, " is missing");
  return value;
}

bool Declaration::has(std::string_view name) const { return node_.attributes.contains(name); }

int64_t Declaration::integer(std::string_view name, std::optional<int64_t> fallback) const {
  return fallback && !has(name) ? *fallback : required<int64_t>(node_, name, "an integer");
}

double Declaration::real(std::string_view name, std::optional<double> fallback) const {
  return fallback && !has(name) ? *fallback : required<double>(node_, name, "a float");
}

std::string Declaration::text(std::string_view name, std::optional<std::string_view> fallback) const {
  return fallback && !has(name) ? std::string(*fallback) : required<std::string>(node_, name, "a string");
}

int Declaration::choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const std::string given = text(name, *choices.begin());
  const auto* found = std::find(choices.begin(), choices.end(), given);
  require(found != choices.end(), "attribute '", name, "' must be one of ", std::vector(choices), ", got '",
          given, "'");
  return static_cast<int>(found - choices.begin());
}

DType Declaration::dtype(std::string_view name, std::optional<DType> fallback) const {
  return fallback && integer(name, 0) == 0 ? *fallback : dtype_from_code(integer(name));
}

const std::vector<int64_t>& Declaration::integers(std::string_view name) const {
  return list<int64_t>(node_, name, "a list of integers");
}
const std::vector<double>& Declaration::reals(std::string_view name) const {
  return list<double>(node_, name, "a list of floats");
}
const std::vector<std::string>& Declaration::texts(std::string_view name) const {
  return list<std::string>(node_, name, "a list of strings");
}
std::shared_ptr<const ir::Constant> Declaration::tensor(std::string_view name) const {
  return required<std::shared_ptr<const ir::Constant>>(node_, name, "a tensor");
}
const OperatorGraph& Declaration::graph(std::string_view name) const {
  return *required<std::shared_ptr<const OperatorGraph>>(node_, name, "a graph");
}
const DeclaredType& Declaration::type(std::string_view name) const {
  return required<DeclaredType>(node_, name, "a type");
}

Dims Node::read_dims(Value value) const {
  Dims dims;
  for (const Scalar element : read(value)) dims.push_back(element.dim());
  return dims;
}

Dim Node::read_dim(Value value) const {
  require(value.size() == 1, "expected one element, got ", value);
  return read(value)[0].dim();
}

std::optional<Dims> Node::dims_input_or_attribute(int index, std::string_view name) const {
  if (const Value value = optional_input(index)) return read_dims(value);
  return has(name) ? std::optional(to_dims(integers(name))) : std::nullopt;
}

Value Node::input_or_attribute(int index, std::string_view name) const {
  if (const Value value = optional_input(index)) return value;
  return has(name) ? scalar(real(name), input(0).dtype()) : Value();
}

Values Node::lower_as(std::string_view op_type, int version, Values inputs,
                      const std::vector<Setting>& settings) const {
  OperatorNode standard = definition();
  standard.domain.clear();
  standard.op_type = op_type;
  standard.opset = standard.version = version;
  for (const Setting& setting : settings)
    std::visit([&](const auto& value) { standard.attributes[setting.first] = {value}; }, setting.second);
  Node node(standard, std::move(inputs), tracer_);
  return find_operator("", op_type)->lower(node).values;
}

}  // namespace sardonyx::ops
