// Lets convolutions use Winograd, which `optimize=False` therefore never does.
#include "ir/primitives.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {
namespace {

void allow_transforms(ir::Graph& graph, const Machine&) {
  graph.sweep([&](const ir::Node& node) {
    if (!node.as<ir::Conv>()) return;
    auto conv = std::make_shared<ir::Conv>(*node.as<ir::Conv>());
    conv->allows_transforms = true;
    ir::Node changed = node;
    changed.primitive = std::move(conv);
    graph.update(node, std::move(changed));
  });
}

const RewriteRegistration transforms_rewrite(100, allow_transforms);

}  // namespace
}  // namespace sardonyx::cpu
