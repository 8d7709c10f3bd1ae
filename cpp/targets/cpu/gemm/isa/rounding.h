// The usual end of a product in a bfloat16 or float16 model, in one pass over a block of float32 sums.
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

// Rounds the sums. With a residual, it then adds that, clamps and rounds again. Pitches are in elements.
struct RoundedBlock {
  const float* sums;
  int64_t sum_pitch;
  const uint16_t* residual = nullptr;
  int64_t residual_pitch = 0;
  float low = 0;
  float high = 0;
  uint16_t* output = nullptr;
  int64_t output_pitch = 0;
  int64_t rows;
  int64_t columns;
};

// Null where the instruction set has nothing to gain over the program runner.
struct RoundingLoop {
  void (*store)(const RoundedBlock&);
  // Leaves float32 that the narrow type holds exactly.
  void (*round_in_place)(float* sums, int64_t pitch, int64_t rows, int64_t columns);
};

struct RoundingLoops {
  RoundingLoop bfloat16;
  RoundingLoop float16;
};

}  // namespace sardonyx::cpu
