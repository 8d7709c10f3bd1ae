#include "runtime/precision.h"

#include <algorithm>
#include <cmath>

#include "ir/graph.h"

namespace sardonyx::runtime {
namespace {

using ir::Value;

bool is_working_float(Value x) {
  return x && x.kind() == ObjectKind::Tensor && is_float(x.dtype()) && size_of(x.dtype()) >= 2;
}

template <class T>
bool any_beyond(const Tensor& tensor, double limit) {
  bool found = false;
  for (const T element : tensor.elements<T>()) found |= std::abs(element) > limit;
  return found;
}

// Attention masks use the lowest float for "never". As infinity, a product with 0 would be NaN.
bool needs_clamping(Value x, double limit) {
  if (info(x.dtype()).largest <= limit) return false;
  if (ir::known_elements(x)) return true;
  const auto& constant = x.storage().constant;
  if (!constant || constant->dtype() != x.dtype()) return false;
  if (x.dtype() == DType::Float32) return any_beyond<float>(constant->tensor(), limit);
  return x.dtype() != DType::Float64 || any_beyond<double>(constant->tensor(), limit);
}

Value narrowed(Value x, DType precision) {
  const double limit = info(precision).largest;
  if (!needs_clamping(x, limit)) return ir::cast(x, precision);
  x = ir::widen(x);
  return ir::cast(ir::where(ir::equal(ir::abs(x), INFINITY), x, ir::clamp(x, -limit, limit)), precision);
}

const ir::Signature::Input* formal_input(const ir::OperatorNode& node, size_t index) {
  if (!node.signature || node.signature->inputs.empty()) return nullptr;
  return &node.signature->inputs[std::min(index, node.signature->inputs.size() - 1)];
}

// The model's own type of an exact input that an earlier node has left in `precision`.
DType original_type(const ir::OperatorNode& node, const ir::Values& inputs, size_t index, DType precision) {
  const auto* formal = formal_input(node, index);
  if (!formal) return precision;
  for (size_t other = 0; other < inputs.size(); ++other) {
    const bool shares_type =
        formal->type_variable >= 0 && formal_input(node, other)->type_variable == formal->type_variable;
    if (shares_type && is_working_float(inputs[other]) && inputs[other].dtype() != precision)
      return inputs[other].dtype();
  }
  return formal->tensor_dtypes >> static_cast<int>(precision) & 1 ? precision : DType::Float32;
}

}  // namespace

DType working_type(DType dtype, DType precision) {
  return precision != DType::Undefined && is_float(dtype) && size_of(dtype) >= 2 ? precision : dtype;
}

// The last bit stands for all further inputs.
bool is_exact_input(ops::ExactInputs exact, size_t index) { return exact >> std::min<size_t>(index, 31) & 1; }

void apply_precision(const ir::OperatorNode& node, ops::ExactInputs exact, DType precision,
                     ir::Values& inputs) {
  const auto is_formula = [&](Value x) { return !x || (ir::known_elements(x) && x.dtype() != precision); };
  if (std::all_of(inputs.begin(), inputs.end(), is_formula)) return;
  const ir::Values given = inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!is_working_float(inputs[i])) continue;
    if (!is_exact_input(exact, i)) {
      inputs[i] = narrowed(inputs[i], precision);
    } else if (inputs[i].dtype() == precision) {
      inputs[i] = ir::cast(inputs[i], original_type(node, given, i, precision));
    }
  }
}

}  // namespace sardonyx::runtime
