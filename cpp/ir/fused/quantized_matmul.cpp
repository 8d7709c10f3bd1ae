#include "ir/fused/quantized_matmul.h"

#include "ir/build.h"
#include "ir/builder.h"

namespace sardonyx::ir {

std::string QuantizedMatMul::attributes() const {
  return cat("codes_per_byte=", codes_per_byte, " block=", block, may_round_input ? " may_round_input" : "",
             levels.empty() ? "" : cat(" levels=", levels));
}

Value try_quantized_matmul(const QuantizedMatMul& how, Value a, Value codes, Value scales,
                           Value zero_points) {
  Builder& builder = Builder::current();
  Values inputs = {a, codes, scales, zero_points};
  if (!builder.accepts(how, inputs)) return {};
  Dims shape = a.shape();
  shape.back() = codes.dim(0);
  return builder.emit(std::make_shared<QuantizedMatMul>(how), std::move(inputs), DType::Float32,
                      std::move(shape));
}

}  // namespace sardonyx::ir
