// Moving a storage's readers, for the passes and for the targets' rewrites. Each needs the current Builder.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace sardonyx::ir {

// Graph::sweep, in which new nodes come from the ONNX nodes that the visited one does.
void rewrite(Graph& graph, const std::function<void(const Node&)>& visit);

Value whole_of(Storage& storage);

// In a sweep: what read `storage` reads `contents` instead, which has its shape and any strides, or else a
// dense copy of that. Nodes that this leaves unread are erased.
void replace(Storage& storage, Value contents);

// The same without a copy, and without erasing. False, with nothing changed, if some reader cannot follow.
bool try_move_readers(Storage& storage, Value contents);

}  // namespace sardonyx::ir
