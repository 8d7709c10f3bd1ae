// What the passes share: reading the graph as algebra. They do so before elementwise fusion, while each Map
// is one scalar function.
#pragma once

#include <functional>
#include <optional>

#include "ir/layout.h"
#include "ir/primitives.h"
#include "ir/rewriting.h"

namespace sardonyx::passes {

// A text that is equal for two nodes only if they compute the same, given such a text for each storage.
std::string signature_of(const ir::Node& node, const std::function<std::string(const ir::Storage&)>& name);

// The node that computes all of x's storage, if it is a P.
template <class P>
const ir::Node* producer_of(ir::Value x) {
  const ir::Storage& storage = x.storage();
  const bool is_plain = storage.kind == ir::Storage::Kind::Computed && x.dtype() == storage.dtype;
  return is_plain && storage.producer->as<P>() ? storage.producer : nullptr;
}

inline bool is_narrow_float(DType dtype) { return is_float(dtype) && size_of(dtype) == 2; }

// If x is `op` of something, the arguments, seen through the same view as x; otherwise empty.
ir::Values arguments_of(ir::Value x, ScalarOp op);

// For x = op(a, b), what `match` first gives for (a, b) or (b, a).
template <class Match>
auto either_order(ir::Value x, ScalarOp op, Match match) -> decltype(match(x, x)) {
  const ir::Values arguments = arguments_of(x, op);
  if (arguments.empty()) return {};
  auto found = match(arguments[0], arguments[1]);
  return found ? found : match(arguments[1], arguments[0]);
}

// Whether every element is this number, as near as its dtype or float32 can hold it.
bool is_constant(ir::Value x, double number);

// Whether x is an operator's result that it rounded to a 16-bit float itself. A pattern may leave that out,
// and round once at its end. What a Cast operator rounds, the model means to lose.
bool is_rounded_result(ir::Value x);

ir::Value before_cast(ir::Value x);  // or x itself

// (codes - zero_point) * scale, all of one shape.
struct Dequantized {
  ir::Value codes;
  ir::Value scale;
  ir::Value zero_point;
  explicit operator bool() const { return static_cast<bool>(codes); }
};

Dequantized dequantized(ir::Value x);

// Each takes the root of a pattern, and gives what replaces its result, or nothing.
ir::Value match_gelu(const ir::Node& node);
ir::Value match_silu(const ir::Node& node);
ir::Value match_softmax(const ir::Node& node);
ir::Value match_rotation(const ir::Node& node);
ir::Value match_attention(const ir::Node& node);
ir::Value match_quantized(const ir::Node& node);  // a MatMul, a Conv or a Gather
ir::Value match_codes(const ir::Node& node);      // a Map, a Pool or a Reduce

}  // namespace sardonyx::passes
