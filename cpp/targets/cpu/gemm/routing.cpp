#include "targets/cpu/gemm/routing.h"

#include <numeric>

namespace sardonyx::cpu {

Routing::Routing(const Shape& shape, const Shape& strides, const Argument& indices, ScratchLayout& layout)
    : table_{.shape = {shape.begin(), shape.end() - 2}, .strides = strides},
      indexing_(indices, table_, {&indices, 1}),
      batches_(indexing_.nest<kOneIndexArrays>()),
      origins_(layout.add<int64_t>(batches_.size())) {}

void Routing::prepare_to_sort(GemmShape& shape, ScratchLayout& layout) {
  rows_ = shape.rows / batches_.size();
  order_ = layout.add<int64_t>(shape.rows);
  runs_ = layout.add<RowRun>(batches_.size());
  shape.batches = std::clamp<int64_t>(table_.shape.back(), 1, batches_.size());
  shape.rows = longest_ = std::min(shape.rows, 2 * divide_up(shape.rows, shape.batches));
}

const int64_t* Routing::resolve(const ScratchMemory& scratch) const {
  int64_t* const origins = origins_.in(scratch);
  Nest<kOneIndexArrays>::Cursor cursor(batches_, 0);
  for (int64_t batch = 0; batch < batches_.size(); ++batch, cursor.advance()) {
    const int64_t strides[kOneIndexArrays] = {};
    indexing_.resolve(cursor.offsets(), strides, 1, origins + batch);
  }
  return origins;
}

std::pair<const int64_t*, std::span<const RowRun>> Routing::sort(const ScratchMemory& scratch) const {
  const int64_t* const origins = origins_.in(scratch);
  const int64_t batches = batches_.size();
  int64_t* const order = order_.in(scratch);
  std::iota(order, order + batches, 0);
  std::ranges::sort(order, order + batches, {},
                    [&](int64_t batch) { return std::pair(origins[batch], batch); });
  RowRun *const runs = runs_.in(scratch), *end = runs;
  for (int64_t i = 0; i < batches; ++i) {
    if (i == 0 || end[-1].count >= longest_ || origins[order[i]] != origins[order[i - 1]])
      *end++ = {i * rows_, 0, order[i]};
    end[-1].count += rows_;
  }
  // From batches to their rows, from the back so that it can be done in place.
  for (int64_t i = batches * rows_ - 1; rows_ > 1 && i >= 0; --i)
    order[i] = order[i / rows_] * rows_ + i % rows_;
  return {order, {runs, end}};
}

}  // namespace sardonyx::cpu
