#include "ir/rewriting.h"

#include "ir/builder.h"
#include "ir/layout.h"

namespace sardonyx::ir {

void rewrite(Graph& graph, const std::function<void(const Node&)>& visit) {
  graph.sweep([&](const Node& node) {
    Builder::current().origins = node.origins;
    visit(node);
  });
}

Value whole_of(Storage& storage) {
  return Builder::current().graph().add_view(
      {&storage, storage.dtype, storage.shape, row_major_strides(storage.shape), 0});
}

void replace(Storage& storage, Value contents) {
  Graph& graph = Builder::current().graph();
  Value dense = is_whole(contents) ? contents : Value();
  for (const Read read : std::vector(storage.reads.begin(), storage.reads.end())) {
    const Value view = graph.value_of(read);
    Value moved = view_through(view, contents);
    // An output is all of its storage.
    if (!moved || (!read.node && !is_whole(moved))) {
      if (!dense) dense = copy(contents);
      moved = graph.add_view({&dense.storage(), view.dtype(), view.shape(), view.strides(), view.offset()});
    }
    graph.redirect(read, moved);
  }
  graph.erase_if_unread(*storage.producer);
}

bool try_move_readers(Storage& storage, Value contents) {
  Graph& graph = Builder::current().graph();
  std::vector<std::pair<Read, Value>> moves;
  for (const Read read : storage.reads) {
    if (!moves.emplace_back(read, view_through(graph.value_of(read), contents)).second) return false;
  }
  for (const auto& [read, value] : moves) graph.redirect(read, value);
  return true;
}

}  // namespace sardonyx::ir
