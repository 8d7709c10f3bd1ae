// The usual end of a product in a statically quantized model, in one pass over a block of int32 sums.
#pragma once

#include "targets/cpu/elementwise/isa/chain.h"

namespace sardonyx::cpu {

// Quantizes (sum + offset - row sum * zero point) * scale + bias, where each column has its own parameters.
// It may then dequantize that, add a dequantized residual, and quantize again. Every step rounds as the
// operator that it stands for. Pitches are in elements.
struct RequantizedBlock {
  const uint32_t* sums;
  int64_t sum_pitch;
  const uint32_t* row_sums = nullptr;  // of A, if the weights have zero points
  int64_t row_sum_pitch = 0;
  const uint32_t* offsets;  // these four can be read in whole vectors
  const uint32_t* zero_points;
  const float* scales;
  const float* biases;
  Quantizer first;

  const uint8_t* residual = nullptr;
  int64_t residual_pitch = 0;
  uint8_t residual_sign = 0;  // the bit whose flipping makes its codes unsigned
  Dequantizer of_residual;
  float own_scale = 1;
  Quantizer second;

  uint8_t* output;
  int64_t output_pitch;
  int64_t rows;
  int64_t columns;
};

struct RequantizeLoops {
  void (*store)(const RequantizedBlock&);
};

}  // namespace sardonyx::cpu
