// QuantizedMatMul: a product with weights that stay quantized, which a target may decline.
#pragma once

#include "ir/graph.h"

namespace sardonyx::ir {

// inputs: a[..., K], codes[N, bytes], scales[N, blocks] and zero_points[N, blocks]; only a's leading axes
// change from run to run. Gives float32[..., N]: a times the transpose of (code - zero point) * scale.
// The codes have a dtype of one byte. A row may have more of them than K.
struct QuantizedMatMul final : Primitive {
  int codes_per_byte = 1;  // above 1, the codes are unsigned fields of a uint8, lowest first
  int64_t block = 1;       // codes of a row that share a scale and a zero point
  // Whether each block of a row of `a` may be rounded to int8, with a scale of its own.
  bool may_round_input = false;
  std::vector<float> levels;  // if any, what each of the 16 codes of four bits stands for

  std::string_view name() const override { return "QuantizedMatMul"; }
  std::string attributes() const override;
  bool takes_epilogue() const override { return true; }
};

// Absent where the target declines: the caller then dequantizes, and multiplies as usual.
Value try_quantized_matmul(const QuantizedMatMul& how, Value a, Value codes, Value scales, Value zero_points);

}  // namespace sardonyx::ir
