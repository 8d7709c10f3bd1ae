#include "targets/cuda/primitives/sort.h"

#include <algorithm>

#include "ir/primitives.h"

namespace sardonyx::cuda {
namespace {

class TopKKernel final : public Kernel {
 public:
  explicit TopKKernel(const ir::Node& node) : largest_(node.as<ir::TopK>()->largest) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &x = launch.inputs[0], &values = launch.outputs[0];
    const int64_t length = x.shape.back(), kept = values.shape.back(), count = element_count(values.shape);
    const Walk in({x});
    const Part ranks =
        Part("Ranks").field(in.bound(widening(x.dtype), dispatch.index_type())).word(largest_ ? -1 : 0);
    Part take("TakeSorted");
    take.field(in.bound(moving(x.dtype), dispatch.index_type()))
        .pointer(enqueue_sort(dispatch, ranks, count / kept, length, kept))
        .pointer(values.data)
        .pointer(launch.outputs[1].data)
        .words({count, length})
        .extent(kept);
    dispatch.launch_threads("sort.cu", take, count);
  }

 private:
  bool largest_;
};

const Registration sort_kernel(typeid(ir::TopK), make_kernel<TopKKernel>);

}  // namespace

const std::byte* enqueue_sort(Dispatch& dispatch, const Part& keys, int64_t rows, int64_t length,
                              int64_t kept) {
  const int tile_shift = ceil_log2(std::min<int64_t>(length, kSortTile));
  const int64_t tile = int64_t{1} << tile_shift;
  int64_t runs = divide_up(length, tile), run_length = std::min(kept, tile);
  // Padding to whole pairs at most doubles what the tiles keep.
  const size_t bytes = rows * (runs > 1 ? 2 * runs : 1) * run_length * sizeof(SortEntry);
  std::byte* sorted = dispatch.scratch(bytes);
  std::byte* spare = runs > 1 ? dispatch.scratch(bytes) : nullptr;
  Part sort("SortTiles");
  sort.field(keys).words({rows, length, tile_shift}).extent(runs).word(run_length).pointer(sorted);
  dispatch.launch("sort.cu", sort, divide_up(rows * runs * tile, kSortTile));

  while (runs > 1) {
    const int64_t pairs = divide_up(runs, 2), count = rows * pairs * 2 * run_length;
    const int64_t merged_length = std::min(kept, 2 * run_length);
    Part merge("MergeRuns");
    merge.argument(dispatch.index_type())
        .pointer(sorted)
        .pointer(spare)
        .words({count, runs, merged_length})
        .extent(run_length)
        .extent(pairs);
    dispatch.launch_threads("sort.cu", merge, count);
    std::swap(sorted, spare);
    runs = pairs;
    run_length = merged_length;
  }
  return sorted;
}

}  // namespace sardonyx::cuda
