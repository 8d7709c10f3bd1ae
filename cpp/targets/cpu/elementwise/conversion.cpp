#include "targets/cpu/elementwise/conversion.h"

#include <cstring>

#include "core/error.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cpu/machine/float_mode.h"

namespace sardonyx::cpu {
namespace {

// Two tiles of the widest compute type take a quarter of L1.
constexpr int64_t kTile = 512;
// About ten microseconds of work.
constexpr int64_t kConversionGrain = 64 * kTile;

}  // namespace

Conversion::Conversion(DType from, DType to, CastMode mode, Isa isa)
    : from_width_(size_of(from)), to_width_(size_of(to)), mode_(mode) {
  ensure(is_real(from) && is_real(to), "no loop converts ", from, " to ", to);
  const auto& table = loops<ConvertLoops>(isa);
  if (const ConvertLoop whole = table.shortcut(from, to)) {
    steps_[step_count_++] = whole;
    return;
  }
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

BlockConverter::BlockConverter(DType from, DType to, Isa isa)
    : conversion_(from, to, {}, isa),
      converts_(from != to),
      from_width_(size_of(from)),
      to_width_(size_of(to)),
      gather_(copy_block_for(from_width_, isa)),
      scatter_(copy_block_for(to_width_, isa)) {}

void BlockConverter::operator()(const std::byte* from, BlockStrides from_strides, std::byte* to,
                                BlockStrides to_strides, int64_t rows, int64_t columns) const {
  if (rows <= 0 || columns <= 0) return;
  if (!converts_) return gather_(from, from_strides, to, to_strides, rows, columns);

  const auto convert_rows = [&](const std::byte* source, int64_t source_pitch, std::byte* target,
                                int64_t target_pitch, int64_t count, int64_t length) {
    if (source_pitch == length && target_pitch == length) return conversion_(source, target, count * length);
    for (int64_t i = 0; i < count; ++i)
      conversion_(source + i * source_pitch * from_width_, target + i * target_pitch * to_width_, length);
  };
  // Shorter rows are quicker gathered, and converted as one.
  constexpr int64_t kShortestConverted = 16;
  const bool is_gapless = from_strides.row == columns && to_strides.row == columns;
  if (from_strides.column == 1 && to_strides.column == 1 && (columns >= kShortestConverted || is_gapless))
    return convert_rows(from, from_strides.row, to, to_strides.row, rows, columns);

  // A tile is a cache line of the narrowest elements tall, so that a transposed source is read whole.
  constexpr int64_t kGathered = 2048, kTileRows = 64;
  alignas(kAlignment) std::byte gathered[kGathered * sizeof(double)], converted[kGathered * sizeof(double)];
  const int64_t tile_rows = std::max(kTileRows, kGathered / columns);
  for (int64_t row = 0; row < rows; row += tile_rows) {
    const int64_t height = std::min(tile_rows, rows - row), widest = kGathered / height;
    for (int64_t column = 0; column < columns; column += widest) {
      const int64_t length = std::min(widest, columns - column);
      std::byte* const place = to + (row * to_strides.row + column * to_strides.column) * to_width_;
      gather_(from + (row * from_strides.row + column * from_strides.column) * from_width_, from_strides,
              gathered, {length, 1}, height, length);
      if (to_strides.column == 1 && length >= kShortestConverted) {
        convert_rows(gathered, length, place, to_strides.row, height, length);
        continue;
      }
      conversion_(gathered, converted, height * length);
      scatter_(converted, {length, 1}, place, to_strides, height, length);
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
  machine.pool->split(
      (count + kTile - 1) / kTile, kConversionGrain / kTile, [&](int64_t begin, int64_t end, int) {
        const int64_t first = begin * kTile;
        conversion(source.data + first * size_of(source.dtype), result.data + first * size_of(dtype),
                   std::min(end * kTile, count) - first);
      });
  caller_mode.leave();
  return result;
}

}  // namespace sardonyx::cpu
