// Finds the products that a GatheredMatMul can replace.
#include "targets/cpu/gemm/gathered.h"

#include "ir/build.h"
#include "ir/layout.h"
#include "ir/primitives.h"
#include "targets/cpu/kernel.h"

namespace sardonyx::cpu {
namespace {

bool absorb_gather(ir::Graph& graph, const ir::Node& product, int factor) {
  const ir::Value matrices = product.inputs[factor];
  const ir::Storage& storage = matrices.storage();
  const ir::Node* gather = storage.producer;
  if (!gather || !gather->as<ir::Gather>() || gather->inputs.size() != 2 || storage.reads.size() != 1)
    return false;
  const ir::Value table = gather->inputs[0];
  if (matrices.rank() < 3 || matrices.dtype() != table.dtype() || !is_whole(gather->outputs[0])) return false;
  if (!same(matrices.size(), gather->outputs[0].size())) return false;  // or an index might go unchecked
  const auto as_factor = [&](ir::Value x) {
    const bool has_memory = x.storage().kind != ir::Storage::Kind::Index;
    const ir::Value contents = has_memory ? try_reshape(x, storage.shape) : ir::Value();
    return contents ? view_through(matrices, contents) : contents;
  };
  const auto leading = [](ir::Value x, int axes) {
    return strided(x, {x.shape().begin(), x.shape().begin() + axes},
                   {x.strides().begin(), x.strides().begin() + axes}, x.offset());
  };
  const ir::Value first = as_factor(leading(table, table.rank() - 1)), indices = as_factor(gather->inputs[1]);
  const int batch_axes = matrices.rank() - 2;
  if (!first || !indices || table.rank() >= kMaxRank || matrices.rank() >= kMaxRank) return false;
  if (!indices.strides()[batch_axes].is(0) && !indices.dim(batch_axes).is(1)) return false;
  if (!indices.strides().back().is(0) && !indices.dim(-1).is(1)) return false;

  ir::Dims shape = first.shape(), strides = first.strides();
  shape.insert(shape.end() - 2, table.dim(-1));
  strides.insert(strides.end() - 2, table.strides().back());
  auto primitive = std::make_shared<GatheredMatMul>();
  ir::Node merged = product;
  merged.inputs[factor] = strided(first, shape, strides, first.offset());
  // A column lies in memory as its transpose does, and only the right factor is packed.
  if (factor == 0 && product.outputs[0].dim(-1).is(1)) {
    std::swap(merged.inputs[0], merged.inputs[++factor]);
    for (ir::Values* values : {&merged.inputs, &merged.operands, &merged.outputs}) {
      for (ir::Value& x : *values) x = swap_axes(x, x.rank() - 2, x.rank() - 1);
    }
  }
  primitive->factor = factor;
  merged.primitive = std::move(primitive);
  merged.inputs.push_back(leading(indices, batch_axes));
  // A bad index is the Gather's error.
  merged.origins.insert(merged.origins.begin(), gather->origins.begin(), gather->origins.end());
  graph.absorb(product, *gather, std::move(merged));
  return true;
}

void absorb_gathers(ir::Graph& graph, const Machine&) {
  graph.sweep([&](const ir::Node& node) {
    if (!node.as<ir::MatMul>()) return;
    const int larger = node.inputs[1].dim(-1).hint() >= node.inputs[0].dim(-2).hint();
    if (!absorb_gather(graph, node, larger)) absorb_gather(graph, node, 1 - larger);
  });
}

const RewriteRegistration gathered_rewrite(60, absorb_gathers);

}  // namespace
}  // namespace sardonyx::cpu
