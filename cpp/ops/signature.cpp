#include "ops/signature.h"

#include <algorithm>

#include "core/error.h"

namespace sardonyx::ops {
namespace {

bool contains(uint64_t dtypes, DType dtype) { return dtypes >> static_cast<int>(dtype) & 1; }

std::string allowed_by(const ir::Signature::Input& formal) {
  std::vector<DType> dtypes;
  for (int code = 1; code < kDTypeCount; ++code) {
    const auto dtype = static_cast<DType>(code);
    if (contains(formal.tensor_dtypes ? formal.tensor_dtypes : formal.sequence_dtypes, dtype))
      dtypes.push_back(dtype);
  }
  if (dtypes.empty()) return "a map or an optional";
  return cat(formal.tensor_dtypes ? "a tensor of one of " : "a sequence of one of ", dtypes);
}

bool allows(const ir::Signature::Input& formal, ir::Value input, DType stand_in) {
  const DType dtype = input.dtype();
  const auto fits = [&](uint64_t dtypes) {
    return contains(dtypes, dtype) || (dtype == stand_in && contains(dtypes, DType::Float32));
  };
  switch (input.kind()) {
    case ObjectKind::Tensor: return fits(formal.tensor_dtypes);
    case ObjectKind::Sequence:
      return dtype == DType::Undefined ? formal.sequence_dtypes || formal.takes_other
                                       : fits(formal.sequence_dtypes);
    default: return formal.takes_other;
  }
}

}  // namespace

void check_signature(const ir::OperatorNode& node, const ir::Values& inputs, DType stand_in) {
  if (!node.signature || node.signature->inputs.empty()) return;
  const auto& formals = node.signature->inputs;
  const auto formal_of = [&](size_t index) -> const auto& {
    return formals[std::min(index, formals.size() - 1)];
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    const ir::Signature::Input& formal = formal_of(i);
    if (!allows(formal, inputs[i], stand_in)) {
      fail(ErrorKind::Model, "input '", formal.name, "' must be ", allowed_by(formal), ", got ", inputs[i]);
    }
    if (formal.type_variable < 0 || inputs[i].kind() != ObjectKind::Tensor) continue;
    for (size_t earlier = 0; earlier < i; ++earlier) {
      if (!inputs[earlier] || formal_of(earlier).type_variable != formal.type_variable) continue;
      const bool is_mixed_by_precision = stand_in != DType::Undefined && is_float(inputs[i].dtype());
      require(inputs[earlier].dtype() == inputs[i].dtype() || is_mixed_by_precision, "inputs '",
              formal_of(earlier).name, "' and '", formal.name, "' must have one dtype, got ", inputs[earlier],
              " and ", inputs[i]);
      break;
    }
  }
}

}  // namespace sardonyx::ops
