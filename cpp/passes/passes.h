// The passes over a primitive graph. Each needs the graph's Builder to be current.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include "ir/graph.h"

namespace sardonyx::passes {

// What constant folding needs from a model: a way to compute, and the results that other plans hold.
struct Folder {
  // The contents of each storage that the node writes, in order. It reads only constants.
  std::function<std::vector<Tensor>(const ir::Node&)> evaluate;
  std::unordered_map<std::string, std::weak_ptr<const ir::Constant>> results;
};

void remove_dead_code(ir::Graph& graph);
// Shares equal nodes, and drops the copies and widening casts that a reader does not need.
void simplify(ir::Graph& graph);
// Finds GELU, layer and RMS normalization, rotary embedding and attention where they are spelled out.
void recognize_patterns(ir::Graph& graph);
void fold_constants(ir::Graph& graph, Folder& folder);
// Moves per-channel scaling after a Conv, such as BatchNormalization's, into its weights.
void fold_channel_scales(ir::Graph& graph);
// Joins Maps to one another, and to the primitives before them as epilogues.
void fuse_elementwise(ir::Graph& graph);
// Makes one product of those that share their input and their epilogue. It leaves constants to fold.
void merge_siblings(ir::Graph& graph);

// All of the above in order, then the target's own; without `optimize`, only dead code and folding.
// SARDONYX_SKIP_PASSES and SARDONYX_PRINT_PASSES each take a comma-separated list of names, or "all".
void run_pipeline(ir::Graph& graph, Folder& folder, bool optimize,
                  const std::function<void(ir::Graph&)>& target_pass);

}  // namespace sardonyx::passes
