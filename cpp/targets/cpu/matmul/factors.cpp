#include "targets/cpu/matmul/factors.h"

#include <bit>

#include "targets/cpu/quantized/byte_quads.h"

namespace sardonyx::cpu {
namespace {

bool fits_int16(DType dtype) { return is_integer(dtype) && (size_of(dtype) == 1 || dtype == DType::Int16); }

CopyBlock copy_block_for(DType dtype, Isa isa) {
  return loops<MoveLoops>(isa).copy_block[std::countr_zero(static_cast<unsigned>(size_of(dtype)))];
}

}  // namespace

FactorTypes::FactorTypes(DType a, DType b, Isa isa, bool plain)
    : isa(isa), sum(compute_type(a)), operand(sum), packed(sum), width(size_of(sum)) {
  if (is_float(sum)) {
    arithmetic = width == 4 ? Arithmetic::Float32 : Arithmetic::Float64;
  } else {
    arithmetic = width == 4 ? Arithmetic::Int32 : Arithmetic::Int64;
  }
  if (!plain && fits_int16(a) && fits_int16(b)) {
    arithmetic = Arithmetic::Int16Pairs;
    operand = packed = DType::Int16;
    per_step = 2;
  }
  const auto& table = loops<ProductLoops>(isa).by_arithmetic;
  loop = packed_loop = &table[static_cast<int>(arithmetic)];
  if (!plain && (b == DType::BFloat16 || b == DType::Float16)) {
    packed = b;
    packed_loop = &table[static_cast<int>(b == DType::BFloat16 ? Arithmetic::BFloat16 : Arithmetic::Float16)];
  }
}

FactorTypes::FactorTypes(ir::Value a, ir::Value b, int batch_axes, Isa isa, bool plain)
    : FactorTypes(a.dtype(), b.dtype(), isa, plain) {
  if (plain || !suits_byte_quads(a, b, batch_axes, isa)) return;
  arithmetic = Arithmetic::ByteQuads;
  operand = DType::UInt8;
  packed = DType::Int8;
  per_step = 4;
  loop = packed_loop = &loops<ProductLoops>(isa).by_arithmetic[static_cast<int>(arithmetic)];
}

int FactorTypes::panel_vectors(int64_t columns) const {
  const int64_t vectors = divide_up(columns, loop->lanes);
  const int widest = loop->max_panel_vectors;
  if (vectors <= widest) return std::max(1, static_cast<int>(vectors));
  // The widest is a little quicker, unless it leaves a thin last panel or an odd one for two threads to
  // share.
  const auto padded = [&](int64_t width) { return round_up(vectors, 2 * width); };
  return widest > 2 && 15 * padded(widest) > 16 * padded(widest - 1) ? widest - 1 : widest;
}

BlockConverter::BlockConverter(DType from, DType to, Isa isa)
    : conversion_(from, to, {}, isa),
      converts_(from != to),
      from_width_(size_of(from)),
      to_width_(size_of(to)),
      gather_(copy_block_for(from, isa)),
      scatter_(copy_block_for(to, isa)) {}

void BlockConverter::operator()(const std::byte* from, BlockStrides from_strides, std::byte* to,
                                BlockStrides to_strides, int64_t rows, int64_t columns) const {
  if (rows <= 0 || columns <= 0) return;
  if (!converts_) return gather_(from, from_strides, to, to_strides, rows, columns);

  constexpr int64_t kShortRow = 64;
  if (from_strides.column == 1 && to_strides.column == 1) {
    if (from_strides.row == columns && to_strides.row == columns)
      return conversion_(from, to, rows * columns);
    if (columns >= kShortRow) {
      for (int64_t row = 0; row < rows; ++row) {
        conversion_(from + row * from_strides.row * from_width_, to + row * to_strides.row * to_width_,
                    columns);
      }
      return;
    }
  }

  constexpr int64_t kTile = 1024;
  alignas(kAlignment) std::byte gathered[kTile * sizeof(double)];
  alignas(kAlignment) std::byte converted[kTile * sizeof(double)];
  const int64_t tile_columns = std::min(columns, kShortRow);
  const int64_t tile_rows = kTile / tile_columns;
  for (int64_t row = 0; row < rows; row += tile_rows) {
    for (int64_t column = 0; column < columns; column += tile_columns) {
      const int64_t height = std::min(tile_rows, rows - row),
                    length = std::min(tile_columns, columns - column);
      gather_(from + (row * from_strides.row + column * from_strides.column) * from_width_, from_strides,
              gathered, {length, 1}, height, length);
      conversion_(gathered, converted, height * length);
      scatter_(converted, {length, 1}, to + (row * to_strides.row + column * to_strides.column) * to_width_,
               to_strides, height, length);
    }
  }
}

}  // namespace sardonyx::cpu
