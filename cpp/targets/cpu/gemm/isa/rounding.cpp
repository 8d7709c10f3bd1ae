#include "targets/cpu/gemm/isa/rounding.h"

#include "targets/cpu/gemm/isa/narrow.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

template <class Math, bool kAdds>
void store_rows(const RoundedBlock block) {
  const Floats low = splat(block.low), high = splat(block.high);
  const auto result = [&](Floats sum, const void* residual) {
    if constexpr (kAdds) sum = min(max(Narrow<Math>::round(sum) + Math::load_weights(residual), low), high);
    return Narrow<Math>::encode(sum);
  };
  const int64_t whole = block.columns / kWidth * kWidth, left = block.columns - whole;
  for (int64_t row = 0; row < block.rows; ++row) {
    const float* sums = block.sums + row * block.sum_pitch;
    const uint16_t* residual = block.residual + row * block.residual_pitch;
    uint16_t* output = block.output + row * block.output_pitch;
    for (int64_t i = 0; i < whole; i += kWidth)
      store(output + i, result(load(sums + i), kAdds ? residual + i : nullptr));
    if (left == 0) continue;
    Halves last{};
    if constexpr (kAdds) __builtin_memcpy(&last, residual + whole, left * sizeof(uint16_t));
    last = result(load_first(sums + whole, left), &last);
    __builtin_memcpy(output + whole, &last, left * sizeof(uint16_t));
  }
}

template <class Math>
void store_block(const RoundedBlock& block) {
  (block.residual ? store_rows<Math, true> : store_rows<Math, false>)(block);
}

template <class Math>
void round_in_place(float* sums, int64_t pitch, int64_t rows, int64_t columns) {
  if (pitch == columns) {
    columns *= rows;
    rows = 1;
  }
  for (; rows > 0; --rows, sums += pitch) {
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + kWidth <= columns; i += kWidth) store(sums + i, Narrow<Math>::round(load(sums + i)));
    if (i < columns)
      store_first(sums + i, Narrow<Math>::round(load_first(sums + i, columns - i)), columns - i);
  }
}

template <class Math>
constexpr RoundingLoop loop_for() {
  if constexpr (kWidensInRegisters) return {store_block<Math>, round_in_place<Math>};
  return {};
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(RoundingLoops, {loop_for<BFloat16Math>(), loop_for<Float16Math>()})
