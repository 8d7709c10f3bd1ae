// Has the producers of a concatenation's pieces write them where they belong, so that nothing is copied.
#include "ir/layout.h"
#include "ir/rewriting.h"
#include "targets/cpu/conv/separable.h"

namespace sardonyx::cpu {
namespace {

using ir::Value;

// Shorter rows share cache lines with their neighbours', and are quicker written densely and copied.
constexpr int64_t kShortestRowBytes = kAlignment;

bool has_even_rows(Value view) {
  const ir::Dim rows = ir::product(std::span(view.shape()).first(view.rank() - 1));
  return static_cast<bool>(try_reshape(view, {rows, view.shape().back()}));
}

bool can_write(const ir::Node& node, Value place) {
  if (place.rank() == 0 || !place.strides().back().is(1)) return false;
  if (place.shape().back().typical() * size_of(place.dtype()) < kShortestRowBytes) return false;
  if (node.as<ir::Map>() || node.as<ir::Copy>()) return true;
  return (node.as<ir::Conv>() || node.as<ir::MatMul>() || node.as<SeparableConv>()) && has_even_rows(place);
}

// Has the producer of `piece` write it at `place`, and its readers find it there.
bool move_piece(ir::Graph& graph, Value piece, Value place) {
  ir::Storage& storage = piece.storage();
  // What the plan hands on must stay dense and its own.
  if (!storage.producer || storage.is_output() || storage.has_several_writers) return false;
  if (!is_whole(piece) || piece.dtype() != storage.dtype || place.dtype() != place.storage().dtype)
    return false;
  const Value contents = try_reshape(place, storage.shape);
  if (!contents || storage.producer->written().size() != 1) return false;

  ir::Node moved = *storage.producer;
  for (Value& output : moved.outputs) {
    if (!(output = view_through(output, contents))) return false;
  }
  if (!can_write(moved, moved.outputs[0]) || !try_move_readers(storage, contents)) return false;
  place.storage().has_several_writers = true;
  graph.update(*storage.producer, std::move(moved));
  return true;
}

void concatenate_in_place(ir::Graph& graph, const Machine&) {
  graph.sweep([&](const ir::Node& copy) {
    if (!copy.as<ir::Copy>() || copy.inputs.size() < 2 || copy.outputs[0].storage().is_output()) return;
    std::vector<size_t> kept;
    for (size_t i = 0; i < copy.inputs.size(); ++i) {
      if (!move_piece(graph, copy.inputs[i], copy.outputs[i])) kept.push_back(i);
    }
    // Afterwards, since a piece that stays may be part of one that moves.
    ir::Node rest{.primitive = copy.primitive, .origins = copy.origins};
    for (const size_t i : kept) {
      rest.inputs.push_back(copy.inputs[i]);
      rest.outputs.push_back(copy.outputs[i]);
    }
    rest.inputs.empty() ? graph.erase(copy) : graph.update(copy, std::move(rest));
  });
}

// Last: the other rewrites expect dense results with one writer each.
const RewriteRegistration concat_in_place_rewrite(1000, concatenate_in_place);

}  // namespace
}  // namespace sardonyx::cpu
