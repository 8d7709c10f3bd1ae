// Operators that have no schema in onnx, and so bring their own.
#pragma once

#include "ops/node.h"

namespace sardonyx::ops {

// An attribute with its default, {"alpha", 1.0}, or with only its kind, {"pads", kInts}.
struct AttributeSchema {
  // As AttributeProto numbers them.
  enum class Kind : uint8_t { Float = 1, Int = 2, Text = 3, Floats = 6, Ints = 7, Texts = 8 };

  AttributeSchema(std::string_view name, Kind kind, bool is_required = false)
      : name(name), kind(kind), is_required(is_required) {}
  AttributeSchema(std::string_view name, int number) : name(name), kind(Kind::Int), fallback(number) {}
  AttributeSchema(std::string_view name, double number) : name(name), kind(Kind::Float), fallback(number) {}
  AttributeSchema(std::string_view name, const char* text)
      : name(name), kind(Kind::Text), fallback(std::string_view(text)) {}

  std::string_view name;
  Kind kind;
  std::variant<std::monostate, int, double, std::string_view> fallback;
  bool is_required = false;
};
constexpr auto kFloat = AttributeSchema::Kind::Float;
constexpr auto kInt = AttributeSchema::Kind::Int;
constexpr auto kText = AttributeSchema::Kind::Text;
constexpr auto kFloats = AttributeSchema::Kind::Floats;
constexpr auto kInts = AttributeSchema::Kind::Ints;
constexpr auto kTexts = AttributeSchema::Kind::Texts;
constexpr bool kRequired = true;

using AttributeSchemas = std::vector<AttributeSchema>;
AttributeSchemas operator+(AttributeSchemas common, const AttributeSchemas& more);

// Nothing checks its inputs, so the lowering does.
struct VendorOperator {
  std::string_view op_type;
  Results (*lower)(Node&);
  AttributeSchemas attributes;
  ExactInputs exact_inputs = 0;
  void (*check)(const Declaration&) = nullptr;  // refuses, at load, the forms that do not run
};

// As Family.
struct VendorFamily {
  VendorFamily(std::string_view domain, std::initializer_list<VendorOperator> operators);
};

const VendorOperator* find_vendor_operator(std::string_view domain, std::string_view op_type);

inline void refuse_if(bool used, std::string_view feature) {
  if (used) fail(ErrorKind::Unsupported, feature, " is not supported");
}

}  // namespace sardonyx::ops
