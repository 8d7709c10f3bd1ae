// Softmax and LogSoftmax, as ONNX's function bodies spell them out. The spelling stands for the operator, so
// in a narrow type too it rounds once.
#include <algorithm>

#include "ir/builder.h"
#include "ir/fused/rows.h"
#include "passes/matching.h"

namespace sardonyx::passes {

using namespace ir;
using enum ScalarOp;

namespace {

// Whether `spread` is the reduction of `source` along the axis, broadcast back along it.
bool is_reduction(Value spread, Reduction op, Value source, int axis) {
  if (const Values wide = arguments_of(spread, Cast); !wide.empty()) spread = wide[0];
  const Node* node = producer_of<Reduce>(spread);
  if (!node || node->as<Reduce>()->op != op || node->as<Reduce>()->axes != 1) return false;
  Axes order = memory_order({source});
  std::stable_partition(order.begin(), order.end(), [&](int64_t other) { return other != axis; });
  if (!same(transpose(source, order), node->inputs[0])) return false;
  return same(broadcast_to(transpose(unsqueeze(node->outputs[0], -1), inverse(order)), source.shape()),
              spread);
}

// The operator's result, if `raised` is exp(x - max x) and `total` is its sum.
Value from_exponentials(Value raised, Value total, bool logarithm) {
  const Values shifted = arguments_of(raised, Exp);
  const Values terms = shifted.empty() ? Values() : arguments_of(shifted[0], Subtract);
  for (int axis = 0; !terms.empty() && axis < raised.rank(); ++axis) {
    if (is_reduction(total, Reduction::Sum, raised, axis) &&
        is_reduction(terms[1], Reduction::Max, terms[0], axis) &&
        Builder::current().accepts(Softmax(), {move_axis(terms[0], axis, -1)})) {
      return cast(softmax(terms[0], axis, logarithm), raised.dtype());
    }
  }
  return {};
}

// The result of shifted - log(total), where what was summed is exp(shifted) in the same arrangement.
Value from_logarithm(Value shifted, Value total) {
  const Values wide = arguments_of(total, Cast);
  const Node* sum = producer_of<Reduce>(wide.empty() ? total : wide[0]);
  if (!sum || !same(sum->inputs[0].storage().shape, shifted.storage().shape)) return {};
  const Value raised = strided(sum->inputs[0], shifted.shape(), shifted.strides(), shifted.offset());
  const Values exponent = arguments_of(raised, Exp);
  return !exponent.empty() && same(exponent[0], shifted) ? from_exponentials(raised, total, true) : Value();
}

}  // namespace

Value match_softmax(const Node& node) {
  const Value result = node.outputs[0];
  if (!is_float(result.dtype())) return {};
  if (const Values quotient = arguments_of(result, Divide); !quotient.empty()) {
    return from_exponentials(quotient[0], quotient[1], false);
  }
  const Values terms = arguments_of(result, Subtract);
  const Values total = terms.empty() ? Values() : arguments_of(terms[1], Log);
  return total.empty() ? Value() : from_logarithm(terms[0], total[0]);
}

}  // namespace sardonyx::passes
