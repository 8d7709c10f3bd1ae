// Gather and Scatter.
#include <algorithm>

#include "core/error.h"
#include "ir/primitives.h"
#include "targets/cuda/primitives/map.h"
#include "targets/cuda/primitives/sort.h"

namespace sardonyx::cuda {
namespace {

// Whether whole packs stay aligned when any index moves them.
bool stays_packed(const Argument& table, size_t indexed_axes, int lanes) {
  return std::all_of(table.strides.end() - indexed_axes, table.strides.end(),
                     [&](int64_t stride) { return stride % lanes == 0; });
}

class IndexingKernel : public Kernel {
 public:
  explicit IndexingKernel(const ir::Node& node)
      : origin_(std::make_shared<const std::string>(node.origins.empty() ? "" : node.origins[0])) {}

 protected:
  // `table` is [s..., d1..dk].
  Part lookup(Dispatch& dispatch, const Argument& table, std::span<const Argument> indices) const {
    Part part("Lookup");
    int64_t wide_mask = 0;
    for (size_t i = 0, axis = table.shape.size() - indices.size(); i < indices.size(); ++i, ++axis) {
      wide_mask |= int64_t{indices[i].dtype == DType::Int64} << i;
      part.words({table.shape[axis], table.strides[axis]});
    }
    part.argument(std::ssize(indices)).argument(wide_mask).words({0, 0});
    dispatch.add_fault_site(part, origin_);
    return part;
  }

 private:
  std::shared_ptr<const std::string> origin_;
};

class GatherKernel final : public IndexingKernel {
 public:
  using IndexingKernel::IndexingKernel;

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &table = launch.inputs[0], &result = launch.outputs[0];
    const auto indices = std::span(launch.inputs).subspan(1);
    std::vector<Argument> tensors(indices.begin(), indices.end());
    tensors.insert(tensors.end(),
                   {permuted(table, axes_between(0, static_cast<int>(result.shape.size()))), result});
    Walk walk(std::move(tensors));
    const bool shares_indices = std::all_of(walk.tensors().begin(), walk.tensors().end() - 2,
                                            [](const Argument& index) { return index.strides.back() == 0; });
    const int lanes = shares_indices ? walk.lanes() : 1;
    if (!stays_packed(table, indices.size(), lanes)) walk.force(indices.size(), Access::Strided);

    const int64_t count = element_count(result.shape);
    Part kernel("Gather");
    kernel.argument(stored_type(of_same_width(result.dtype)))
        .field(walk.part(dispatch.index_type(), lanes))
        .field(lookup(dispatch, table, indices))
        .word(count);
    dispatch.launch_threads("gather.cu", kernel, count / lanes);
  }
};

// False if two elements of a view, other than along a broadcast axis, are sure to be apart.
bool may_overlap(const Argument& view) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != 0)
      axes.emplace_back(std::abs(view.strides[axis]), view.shape[axis]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

ScalarOp combiner_of(ir::Reduction op) {
  switch (op) {
    case ir::Reduction::Sum: return ScalarOp::Add;
    case ir::Reduction::Product: return ScalarOp::Multiply;
    case ir::Reduction::Max: return ScalarOp::Maximum;
    case ir::Reduction::Min: return ScalarOp::Minimum;
    default: return ScalarOp::Load;
  }
}

// Updates are sorted by destination. Axes along which the indices stay the same and the destination moves
// make up a slice, which needs only one key.
class ScatterKernel final : public IndexingKernel {
 public:
  explicit ScatterKernel(const ir::Node& node)
      : IndexingKernel(node), op_(combiner_of(node.as<ir::Scatter>()->op)) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &updates = launch.inputs[1], &table = launch.outputs[1];
    const auto indices = std::span(launch.inputs).subspan(2);
    enqueue_copy(dispatch, launch.inputs[0], launch.outputs[0]);
    if (element_count(updates.shape) == 0) return;

    std::vector<int> order, slice_axes;
    const bool has_slices = !may_overlap(table);
    for (int axis = 0; axis < std::ssize(updates.shape); ++axis) {
      const bool same_indices = std::all_of(indices.begin(), indices.end(),
                                            [&](const Argument& index) { return index.strides[axis] == 0; });
      (has_slices && same_indices && table.strides[axis] != 0 ? slice_axes : order).push_back(axis);
    }
    std::vector<Argument> keyed;
    for (const Argument& index : indices) keyed.push_back(permuted(index, order));
    keyed.push_back(permuted(table, order));
    const int64_t count = element_count(keyed.back().shape), slice = element_count(updates.shape) / count;
    const Part keys = Part("Destinations")
                          .field(Walk(keyed).part(dispatch.index_type()))
                          .field(lookup(dispatch, table, indices));
    const std::byte* sorted = enqueue_sort(dispatch, keys, 1, count, count);

    order.insert(order.end(), slice_axes.begin(), slice_axes.end());
    Walk walk({permuted(updates, order), permuted(table, order)});
    const int lanes = walk.lanes(slice);
    if (!stays_packed(table, indices.size(), lanes)) walk.force(1, Access::Strided);
    Part apply("ApplyUpdates");
    apply.argument(cat("ScalarOp(", static_cast<int>(op_), ")"))
        .argument(op_ == ScalarOp::Load ? of_same_width(updates.dtype) : updates.dtype)
        .field(walk.part(dispatch.index_type(), lanes))
        .pointer(sorted)
        .word(count)
        .extent(slice);
    dispatch.launch_threads("sort.cu", apply, count * slice / lanes);
  }

 private:
  ScalarOp op_;
};

const Registration gather(typeid(ir::Gather), make_kernel<GatherKernel>);
const Registration scatter(typeid(ir::Scatter), make_kernel<ScatterKernel>);

}  // namespace
}  // namespace sardonyx::cuda
