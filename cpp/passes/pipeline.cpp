// The order of the passes.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/error.h"
#include "passes/passes.h"

namespace sardonyx::passes {
namespace {

bool is_listed(const char* variable, std::string_view name) {
  const char* value = std::getenv(variable);
  if (!value) return false;
  const std::string list = cat(",", value, ",");
  return list == ",all," || list.find(cat(",", name, ",")) != std::string::npos;
}

// Lets the checks and the way round a failed pass be rehearsed.
void spoil(ir::Graph& graph) {
  const ir::Node* first = graph.nodes().empty() ? nullptr : graph.nodes()[0];
  graph.sweep([&](const ir::Node& node) {
    if (&node == first) graph.erase(node);
  });
}

void finish(ir::Graph& graph, std::string_view name) {
  graph.sweep_backwards([&](const ir::Node& node) { graph.erase_if_unread(node); });
  if (is_listed("SARDONYX_PRINT_PASSES", name)) std::fputs(cat("after ", name, ":\n", graph).c_str(), stderr);
  ir::check(graph);
}

}  // namespace

bool Pipeline::run(ir::Graph& graph) {
  const auto run = [&](const std::string& name, const std::function<void(ir::Graph&)>& pass) {
    if (is_listed("SARDONYX_SKIP_PASSES", name) || std::ranges::count(failed, name, &FailedPass::name))
      return true;
    try {
      pass(graph);
      if (is_listed("SARDONYX_FAIL_PASSES", name)) spoil(graph);
      finish(graph, name);
      return true;
    } catch (const Error& error) {
      // Lowering has accepted the model, and only folding looks at its data.
      const bool is_ours =
          name == "fold" ? error.kind() == ErrorKind::Internal : error.kind() != ErrorKind::OutOfMemory;
      if (!is_ours) throw;
      failed.push_back({name, error.what()});
      return false;
    }
  };
  const auto fold = [&] { return run("fold", [&](ir::Graph& folded) { fold_constants(folded, folder); }); };

  finish(graph, "lower");
  if (!optimize) return fold();
  return run("simplify", simplify) && run("patterns", recognize_patterns) && run("widening", skip_widening) &&
         fold() && run("scales", fold_channel_scales) && fold() && run("fuse", fuse_elementwise) &&
         run("siblings", merge_siblings) && fold() && run("target", target_pass);
}

}  // namespace sardonyx::passes
