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

// Shares equal nodes.
void simplify(ir::Graph& graph);
// Finds GELU, layer and RMS normalization, rotary embedding and attention where they are spelled out.
void recognize_patterns(ir::Graph& graph);
// Drops the casts of 16-bit floats before the kernels that widen on load.
void skip_widening(ir::Graph& graph);
void fold_constants(ir::Graph& graph, Folder& folder);
// Moves per-channel scaling after a Conv, such as BatchNormalization's, into its weights.
void fold_channel_scales(ir::Graph& graph);
// Joins Maps to one another, and to the primitives before them as epilogues.
void fuse_elementwise(ir::Graph& graph);
// For a target on which a launch costs more than arithmetic: a Map computes the cheap Maps that it
// broadcasts.
void fuse_broadcasts(ir::Graph& graph);
// Makes one product of those that share their input and their epilogue. It leaves constants to fold.
void merge_siblings(ir::Graph& graph);

// A fault of the engine's own in a pass. The graph is spoilt, but can be built again without that pass.
struct FailedPass {
  std::string name;
  std::string message;
};

struct Pipeline {
  Folder& folder;
  bool optimize;  // if not, it only folds
  std::function<void(ir::Graph&)> target_pass;
  std::vector<FailedPass> failed;  // are left out

  // All of the above in order, then the target's own. False if one failed, which is then added to `failed`.
  // SARDONYX_SKIP_PASSES, SARDONYX_PRINT_PASSES and SARDONYX_FAIL_PASSES each take a comma-separated list of
  // names, or "all".
  bool run(ir::Graph& graph);
};

}  // namespace sardonyx::passes
