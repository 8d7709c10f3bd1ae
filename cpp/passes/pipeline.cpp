// The order of the passes.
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

}  // namespace

void run_pipeline(ir::Graph& graph, Folder& folder, bool optimize,
                  const std::function<void(ir::Graph&)>& target_pass) {
  const auto run = [&](std::string_view name, const std::function<void(ir::Graph&)>& pass) {
    if (!is_listed("SARDONYX_SKIP_PASSES", name)) pass(graph);
    remove_dead_code(graph);
    ir::check(graph, name);
    if (is_listed("SARDONYX_PRINT_PASSES", name))
      std::fputs(cat("after ", name, ":\n", graph).c_str(), stderr);
  };
  const auto fold = [&](ir::Graph& folded) { fold_constants(folded, folder); };

  run("lower", [](ir::Graph&) {});
  if (!optimize) return run("fold", fold);
  run("simplify", simplify);
  run("patterns", recognize_patterns);
  run("fold", fold);
  run("scales", fold_channel_scales);
  run("fold", fold);
  run("fuse", fuse_elementwise);
  run("siblings", merge_siblings);
  run("fold", fold);
  run("target", target_pass);
}

}  // namespace sardonyx::passes
