#include "ir/zero_points.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/builder.h"
#include "ir/layout.h"
#include "ir/primitives.h"

namespace sardonyx::ir {
namespace {

// Fewer filters do not repay a pass for the sums of the windows.
constexpr int64_t kFewestFilters = 64;

void recode(Value& codes, Value& zero_point, DType dtype) {
  if (codes.dtype() == dtype) return;
  zero_point = recoded(zero_point ? cast(zero_point, codes.dtype()) : scalar(0, codes.dtype()));
  codes = recoded(codes);
}

Dim reach_of(Value weights, const Sliding& sliding, int axis) {
  return (sliding.positions[axis] - 1) * sliding.strides[axis] +
         (weights.dim(axis + 2) - 1) * sliding.dilations[axis] + 1;
}

// As under a wide dilation. Only zeros can be skipped.
bool is_mostly_padding(Value x, Value weights, const Sliding& sliding) {
  for (int i = 0; i + 2 < x.rank(); ++i) {
    if (reach_of(weights, sliding, i) > 2 * (x.dim(i + 2) + weights.dim(i + 2))) return true;
  }
  return false;
}

Value conv_of_padded(Value x, Value padding, Value weights, Sliding sliding, int64_t groups) {
  Dims before(2), after(2);
  for (int i = 0; i + 2 < x.rank(); ++i) {
    before.push_back(std::exchange(sliding.pads_before[i], 0));
    after.push_back(max(reach_of(weights, sliding, i) - before.back() - x.dim(i + 2), 0));
  }
  return conv(pad(x, before, after, padding), weights, sliding, groups);
}

// Of the centred codes under each window, as one channel.
Value window_sums(Value x, Value x_zero, Value weights, const Sliding& sliding) {
  Value sums = reduce(Reduction::Sum, x, {1}, /*keep_axes=*/true);
  if (!is_zero(x_zero)) sums = sums - cast(x_zero, sums.dtype()) * x.dim(1);
  return pool(Reduction::Sum, sums, pin(Dims(weights.shape().begin() + 2, weights.shape().end())), sliding);
}

}  // namespace

bool follows_from_constants(Value x) {
  // QuantizeLinear, a recoding and a copy, with room to spare.
  constexpr size_t kMostSteps = 32;
  Values met{x};
  for (size_t i = 0; i < met.size(); ++i) {
    if (met[i].storage().constant) continue;
    const Node* producer = met[i].storage().producer;
    if (!producer || met.size() > kMostSteps) return false;
    if (!producer->as<Map>() && !(producer->as<Copy>() && producer->inputs.size() == 1)) return false;
    producer->for_each_read([&](Value source) { met.push_back(source); });
  }
  return true;
}

Value recoded(Value codes) {
  const bool is_signed = codes.dtype() == DType::Int8;
  return cast(cast(codes, DType::Int32) + (is_signed ? 128 : -128), is_signed ? DType::UInt8 : DType::Int8);
}

bool is_zero(Value zero_point) {
  if (!zero_point) return true;
  if (const std::optional<Number> number = uniform_constant(zero_point)) return number->real() == 0;
  if (!zero_point.storage().constant || !is_integer(zero_point.dtype())) return false;
  const Tensor tensor = zero_point.storage().constant->tensor();
  return std::all_of(tensor.data, tensor.data + tensor.bytes(),
                     [](std::byte b) { return b == std::byte{0}; });
}

Value centred(Value x, Value zero_point, DType dtype) {
  return is_zero(zero_point) ? x : cast(x, dtype) - cast(zero_point, dtype);
}

Value without_vector_axes(Value x, Value a, Value b) {
  if (a.rank() == 1 && x.rank() >= 2) x = squeeze(x, -2);
  return b.rank() == 1 && x.rank() >= 1 ? squeeze(x, -1) : x;
}

Value centred_matmul(Value a, Value a_zero, Value b, Value b_zero) {
  const std::optional<ByteTypes> preferred = Builder::current().preferred_bytes();
  if (preferred && is_byte_code(a.dtype()) && is_byte_code(b.dtype()) && follows_from_constants(b)) {
    recode(a, a_zero, preferred->a);
    recode(b, b_zero, preferred->b);
  }
  Value y = matmul(a, b);
  const auto sums = [&](Value matrix, int axis) {
    return without_vector_axes(reduce(Reduction::Sum, matrix, {axis}, /*keep_axes=*/true), a, b);
  };
  if (!is_zero(a_zero)) y = y - cast(a_zero, y.dtype()) * sums(as_right_matrix(b), -2);
  if (is_zero(b_zero)) return y;
  Value rows = sums(as_left_matrix(a), -1);
  if (!is_zero(a_zero)) rows = rows - cast(a_zero, y.dtype()) * a.dim(-1);
  return y - rows * cast(b_zero, y.dtype());
}

// The padding stands for real zeros. So either it is the zero point, whose share of the sums is then taken
// off, or the input is centred first: int16 holds any difference of two bytes.
// The weights are centred too, unless the target multiplies bytes and they repay the sums of the windows.
Value centred_conv(Value x, Value x_zero, Value weights, Value weights_zero, const Sliding& sliding,
                   int64_t groups) {
  const std::optional<ByteTypes> preferred = Builder::current().preferred_bytes();
  const bool are_codes = is_byte_code(x.dtype()) && is_byte_code(weights.dtype()) &&
                         follows_from_constants(weights) && (preferred || groups == 1);
  if (!are_codes)
    return conv(centred(x, x_zero, DType::Int16), centred(weights, weights_zero, DType::Int16), sliding,
                groups);
  if (preferred && groups == 1 && weights.dim(0) >= kFewestFilters &&
      (weights.dtype() != preferred->b || !is_zero(weights_zero))) {
    recode(weights, weights_zero, preferred->b);
    const Value y = centred_conv(x, x_zero, weights, {}, sliding, groups);
    const Value zeros = cast(unbroadcast(weights_zero), y.dtype());
    return y -
           window_sums(x, x_zero, weights, sliding) * along_axis(reshape(zeros, {zeros.size()}), 1, y.rank());
  }
  weights = centred(weights, weights_zero, DType::Int16);
  // Taps of codes can be joined only if their weights lie next to one another.
  if (groups == 1 && weights.dim(1) < Conv::kFewChannels && weights.dim(-1) > 1)
    weights = move_axis(copy(move_axis(weights, 1, -1)), -1, 1);
  if (preferred) recode(x, x_zero, preferred->a);
  if (is_zero(x_zero)) return conv(x, weights, sliding, groups);
  if (is_mostly_padding(x, weights, sliding))
    return conv(centred(x, x_zero, DType::Int16), weights, sliding, groups);
  const std::optional<Number> padding = preferred ? uniform_constant(x_zero) : std::nullopt;
  const Value y = padding ? conv(x, weights, sliding, groups, static_cast<int>(padding->real()))
                          : conv_of_padded(x, x_zero, weights, sliding, groups);
  Axes of_a_filter(weights.rank() - 1);
  std::iota(of_a_filter.begin(), of_a_filter.end(), 1);
  return y - along_axis(cast(x_zero, y.dtype()) * reduce(Reduction::Sum, weights, of_a_filter), 1, y.rank());
}

}  // namespace sardonyx::ir
