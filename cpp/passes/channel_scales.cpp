// (conv(x, w) + b) * s + t  is  conv(x, w * s) + (b * s + t), for s, t and b that vary by channel alone.
#include <algorithm>
#include <cmath>

#include "ir/builder.h"
#include "ir/finite.h"
#include "passes/matching.h"
#include "passes/passes.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

// Moved inside a sum, zero and infinity would change which elements are NaN, and factors that come near them
// could take the weights out of range.
constexpr double kSmallestScale = 0x1p-48, kLargestScale = 0x1p24;
// Of scaled weights, which must stay normal.
constexpr double kSmallestWeight = 0x1p-126, kLargestWeight = 0x1p127;
// A larger addend drops so many digits that a model may count on it, as in rounding by adding 1.5 * 2^23.
constexpr double kLargestShift = 0x1p12;

// conv * scale + shift, as `result` holds it.
struct Affine {
  Value result;
  Value scale;                 // one axis; absent for 1
  Value shift;                 // one axis; absent for 0
  std::vector<double> scales;  // the elements of `scale`
  std::vector<std::string> origins;
  explicit operator bool() const { return static_cast<bool>(result); }
};

double element(const Tensor& tensor, DType dtype, int64_t offset) {
  return load_number(dtype, tensor.data + offset * size_of(dtype)).real();
}

// One value per channel, if that is all that x, a constant, holds.
Value channel_vector(Value x) {
  if (x.storage().kind != Storage::Kind::Constant || x.size() == 0) return {};
  for (int axis = 0; axis < x.rank() - 1; ++axis) {
    if (!is_broadcast(x, axis)) return {};
  }
  const Value vector = strided(x, {x.dim(-1)}, {x.strides().back()}, x.offset());
  return is_static(vector) ? vector : Value();
}

// The chain with its next step, if one node alone reads it, and adds or multiplies by channel.
Affine extended(const Affine& chain) {
  const Node* node = chain.result.storage().sole_reader();
  if (!node || !node->as<Map>()) return {};
  const ScalarOp op = node->program.back().op;
  if (op != ScalarOp::Add && op != ScalarOp::Multiply) return {};
  return either_order(node->outputs[0], op, [&](Value x, Value parameter) -> Affine {
    const Value vector = same(x, chain.result) ? channel_vector(parameter) : Value();
    if (!vector) return {};
    Affine next = chain;
    const Tensor tensor = vector.storage().constant->tensor();
    const std::vector<int64_t> offsets = element_offsets(vector);
    next.scales.resize(offsets.size(), 1);
    for (size_t i = 0; i < offsets.size(); ++i) {
      const double number = element(tensor, vector.dtype(), offsets[i]);
      if (op == ScalarOp::Multiply) next.scales[i] *= std::abs(number);
      if (op == ScalarOp::Add && std::abs(number) > kLargestShift) return {};
      if (!std::isfinite(number) || next.scales[i] < kSmallestScale || next.scales[i] > kLargestScale)
        return {};
    }
    if (op == ScalarOp::Add) {
      next.shift = next.shift ? next.shift + vector : vector;
    } else {
      next.scale = next.scale ? next.scale * vector : vector;
      if (next.shift) next.shift = next.shift * vector;
    }
    next.result = node->outputs[0];
    if (next.origins.back() != node->origins[0]) next.origins.push_back(node->origins[0]);
    return next;
  });
}

// Such a filter's sums of whole numbers are exact, as a mask's counts must be; scaled weights' would not be.
bool has_whole_filter(Value weights) {
  const Tensor tensor = weights.storage().constant->tensor();
  const std::vector<int64_t> offsets = element_offsets(select(weights, 0, 0));
  for (int64_t filter = 0; filter < weights.dim(0).hint(); ++filter) {
    bool is_zero = true;
    const auto is_whole_number = [&](int64_t offset) {
      const double number = element(tensor, weights.dtype(), offset + filter * weights.strides()[0].hint());
      is_zero &= number == 0;
      return number == std::trunc(number);
    };
    if (std::ranges::all_of(offsets, is_whole_number) && !is_zero) return true;
  }
  return false;
}

}  // namespace

void fold_channel_scales(Graph& graph) {
  rewrite(graph, [](const Node& node) {
    const Value sums = node.outputs[0];
    if (!node.as<Conv>() || !is_float(sums.dtype())) return;
    const Value weights = node.inputs[1];
    if (!weights.storage().constant || weights.dtype() != sums.dtype() || !is_static(weights)) return;

    Affine chain{.result = sums, .origins = node.origins};
    while (Affine next = extended(chain)) chain = std::move(next);
    if (!chain.scale || has_whole_filter(weights)) return;
    const auto [least, most] = std::ranges::minmax(chain.scales);
    if (!is_known_within(weights, kSmallestWeight / least, kLargestWeight / most)) return;
    Builder& builder = Builder::current();
    builder.origins = chain.origins;
    const Value scaled =
        builder.emit(node.primitive, {node.inputs[0], weights * along_axis(chain.scale, 0, sums.rank())},
                     sums.dtype(), sums.shape(), node.sizes);
    replace(chain.result.storage(), chain.shift ? scaled + chain.shift : scaled);
  });
}

}  // namespace sardonyx::passes
