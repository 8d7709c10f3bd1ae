// (conv(x, w) + b) * s + t  is  conv(x, w * s) + (b * s + t), for s, t and b that vary by channel alone.
#include <cmath>

#include "ir/builder.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace sardonyx::passes {

using namespace ir;

namespace {

// A storage that holds conv * scale + shift.
struct Affine {
  const Node* conv = nullptr;
  Value scale;  // one axis; absent for 1
  Value shift;  // one axis; absent for 0
  explicit operator bool() const { return conv != nullptr; }
};

// One value per channel, if that is all that x, a constant, holds. Zero and infinity are left where they
// are: moved inside a sum, they would change which elements are NaN.
Value channel_vector(Value x, bool is_factor) {
  if (x.storage().kind != Storage::Kind::Constant || !x.dim(-1).is_static()) return {};
  for (int axis = 0; axis < x.rank() - 1; ++axis) {
    if (!is_broadcast(x, axis)) return {};
  }
  const Value vector = strided(x, {x.dim(-1)}, {x.strides().back()}, x.offset());
  if (!is_static(vector) || x.size() == 0) return {};
  const Tensor tensor = x.storage().constant->tensor();
  for (const int64_t offset : element_offsets(vector)) {
    const double number = load_number(x.dtype(), tensor.data + offset * size_of(x.dtype())).real();
    if (!std::isfinite(number) || (is_factor && number == 0)) return {};
  }
  return vector;
}

}  // namespace

void fold_channel_scales(Graph& graph) {
  const std::vector<int> reads = graph.count_reads();
  std::unordered_map<const Storage*, Affine> chains;  // those that one node alone reads
  Builder& builder = Builder::current();

  rewrite(graph, [&](const Node& node) -> Value {
    const Value result = node.outputs[0];
    const bool has_one_reader = reads[result.storage().id] == 1;
    if (node.as<Conv>() && is_float(result.dtype()) && has_one_reader) {
      const Value weights = node.inputs[1];
      if (weights.storage().constant && weights.dtype() == result.dtype())
        chains[&result.storage()] = {&node};
    }
    if (!node.as<Map>() || chains.empty()) return {};

    const ScalarOp op = node.program.back().op;
    if (op != ScalarOp::Add && op != ScalarOp::Multiply) return {};
    Affine chain = either_order(result, op, [&](Value x, Value parameter) -> Affine {
      const auto found = chains.find(&x.storage());
      if (found == chains.end() || !is_whole(x) || !same(x.shape(), found->second.conv->outputs[0].shape()))
        return {};
      const Value vector = channel_vector(parameter, op == ScalarOp::Multiply);
      if (!vector) return {};
      Affine next = found->second;
      if (op == ScalarOp::Add) {
        next.shift = next.shift ? next.shift + vector : vector;
      } else {
        next.scale = next.scale ? next.scale * vector : vector;
        if (next.shift) next.shift = next.shift * vector;
      }
      return next;
    });
    if (!chain) return {};

    Value replacement;
    if (chain.scale) {
      const Node& conv = *chain.conv;
      const Value weights = conv.inputs[1] * along_axis(chain.scale, 0, result.rank());
      builder.origins.insert(builder.origins.begin(), conv.origins.begin(), conv.origins.end());
      replacement =
          builder.emit(conv.primitive, {conv.inputs[0], weights}, result.dtype(), result.shape(), conv.sizes);
      if (chain.shift) replacement = replacement + chain.shift;
    }
    if (has_one_reader) chains[&(replacement ? replacement : result).storage()] = chain;
    return replacement;
  });
}

}  // namespace sardonyx::passes
