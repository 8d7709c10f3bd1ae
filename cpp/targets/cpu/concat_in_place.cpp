// Has the producers of a concatenation's pieces write them where they belong, so that nothing is copied.
#include <algorithm>

#include "ir/layout.h"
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
  if (place.shape().back().hint() * size_of(place.dtype()) < kShortestRowBytes) return false;
  if (node.as<ir::Map>() || node.as<ir::Copy>()) return true;
  return (node.as<ir::Conv>() || node.as<ir::MatMul>() || node.as<SeparableConv>()) && has_even_rows(place);
}

class Relocation {
 public:
  explicit Relocation(ir::Graph& graph) : views_(graph.storage_count()), is_fixed_(graph.storage_count()) {
    for (ir::Node* node : graph.nodes) {
      for (ir::Values* values : {&node->inputs, &node->operands, &node->outputs}) {
        for (Value& value : *values) {
          if (value) views_[value.storage().id].push_back(&value);
        }
      }
    }
    for (const Value output : graph.outputs) is_fixed_[output.storage().id] = true;
  }

  // Takes out of the Copy each piece that can be made in its place.
  void empty_out(ir::Node& copy) {
    ir::Storage& whole = copy.outputs[0].storage();
    if (is_fixed_[whole.id]) return;
    for (size_t i = 0; i < copy.inputs.size(); ++i) {
      if (!move(copy.inputs[i], copy.outputs[i])) continue;
      whole.has_several_writers = true;
      moved_.emplace_back(&copy, i);
    }
  }

  // Afterwards, since the index points into the nodes' lists.
  void drop_moved_pieces() const {
    for (auto piece = moved_.rbegin(); piece != moved_.rend(); ++piece) {
      const auto [copy, index] = *piece;
      copy->inputs.erase(copy->inputs.begin() + index);
      copy->outputs.erase(copy->outputs.begin() + index);
    }
  }

 private:
  bool move(Value piece, Value place) {
    const ir::Storage& storage = piece.storage();
    if (storage.kind != ir::Storage::Kind::Computed || is_fixed_[storage.id] || storage.has_several_writers)
      return false;
    if (!is_whole(piece) || piece.dtype() != storage.dtype || place.dtype() != place.storage().dtype)
      return false;
    const Value contents = try_reshape(place, storage.shape);
    if (!contents) return false;

    const ir::Node& producer = *storage.producer;
    if (&producer.outputs[0].storage() != &storage) return false;
    ir::Values relocated;
    for (const Value* view : views_[storage.id]) {
      relocated.push_back(view_through(*view, contents));
      if (!relocated.back()) return false;
      if (view == producer.outputs.data() && !can_write(producer, relocated.back())) return false;
    }
    for (size_t i = 0; i < relocated.size(); ++i) *views_[storage.id][i] = relocated[i];
    return true;
  }

  std::vector<std::vector<Value*>> views_;  // by storage, written or read
  std::vector<bool> is_fixed_;              // the plan hands it on, and so it must stay dense and its own
  std::vector<std::pair<ir::Node*, std::ptrdiff_t>> moved_;
};

void concatenate_in_place(ir::Graph& graph, const Machine&) {
  const auto is_concatenation = [](const ir::Node* node) {
    return node->as<ir::Copy>() && node->inputs.size() > 1;
  };
  if (std::ranges::none_of(graph.nodes, is_concatenation)) return;
  Relocation relocation(graph);
  for (ir::Node* node : graph.nodes) {
    if (is_concatenation(node)) relocation.empty_out(*node);
  }
  relocation.drop_moved_pieces();
  std::erase_if(graph.nodes, [](const ir::Node* node) { return node->outputs.empty(); });
}

// Last: the other rewrites expect dense results with one writer each.
const RewriteRegistration registration(1000, concatenate_in_place);

}  // namespace
}  // namespace sardonyx::cpu
