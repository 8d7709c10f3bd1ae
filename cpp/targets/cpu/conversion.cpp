#include "targets/cpu/conversion.h"

#include <cstring>

#include "core/error.h"
#include "targets/cpu/copy.h"

namespace sardonyx::cpu {
namespace {

// Two tiles of the widest compute type take a quarter of L1.
constexpr int64_t kTile = 512;
// About ten microseconds of work.
constexpr int64_t kGrain = 64 * kTile;

}  // namespace

Conversion::Conversion(DType from, DType to, CastMode mode, Isa isa)
    : from_width_(size_of(from)), to_width_(size_of(to)), mode_(mode) {
  ensure(is_real(from) && is_real(to), "no loop converts ", from, " to ", to);
  const auto& table = loops<ConvertLoops>(isa);
  for (const ConvertLoop step :
       {table.widen[static_cast<int>(from)], table.bridge(from, to), table.narrow[static_cast<int>(to)]}) {
    if (step) steps_[step_count_++] = step;
  }
}

void Conversion::operator()(const void* from, void* to, int64_t count) const {
  if (count == 0) return;
  if (step_count_ == 0) return void(std::memcpy(to, from, count * to_width_));
  if (step_count_ == 1) return steps_[0](from, to, count, mode_);
  alignas(kAlignment) std::byte tiles[2][kTile * sizeof(double)];
  for (int64_t first = 0; first < count; first += kTile) {
    const void* source = static_cast<const std::byte*>(from) + first * from_width_;
    for (int step = 0; step < step_count_; ++step) {
      void* target = step + 1 < step_count_ ? tiles[step] : static_cast<std::byte*>(to) + first * to_width_;
      steps_[step](source, target, std::min(kTile, count - first), mode_);
      source = target;
    }
  }
}

Tensor convert_tensor(const Tensor& tensor, DType dtype, CastMode mode, const Machine& machine) {
  const Conversion conversion(tensor.dtype, dtype, mode, machine.isa);
  Tensor source = tensor;
  if (!tensor.is_dense()) {
    source = Tensor::empty(tensor.dtype, tensor.shape);
    copy_tensor(tensor, source, machine);
  }
  Tensor result = Tensor::empty(dtype, tensor.shape);
  const int64_t count = tensor.size();
  FloatMode caller_mode;
  caller_mode.enter();
  // Whole tiles, so that no two threads write one cache line.
  machine.pool->split((count + kTile - 1) / kTile, kGrain / kTile, [&](int64_t begin, int64_t end, int) {
    const int64_t first = begin * kTile;
    conversion(source.data + first * size_of(source.dtype), result.data + first * size_of(dtype),
               std::min(end * kTile, count) - first);
  });
  caller_mode.leave();
  return result;
}

}  // namespace sardonyx::cpu
