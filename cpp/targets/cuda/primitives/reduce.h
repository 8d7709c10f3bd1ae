// Reductions, which products with a vector, scans and NonZero use too.
#pragma once

#include "ir/build.h"
#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {

// One of kernels/folds.cuh, for elements of a dtype.
struct Fold {
  Fold(ir::Reduction op, DType dtype, bool last_of_ties = false);

  std::string type;
  int64_t identity;  // its bits
  int state_bytes;
};

// The host's side of Rows in kernels/group.cuh. It follows from the shape alone, and so does every sum.
struct Rows {
  // Each thread of a group takes about `packs` packs of `lanes`, as far as a block has threads.
  static Rows whole(int64_t count, int64_t length, int lanes, int packs);
  // The same, in stretches if there would be too few blocks to fill a GPU.
  static Rows stretched(int64_t count, int64_t length, int lanes, int packs);

  Part part() const { return Part("Rows").words({count, length, group_shift, stretch}).extent(stretches); }
  int64_t blocks() const { return divide_up(count / rows_per_group, kThreads >> group_shift) * stretches; }
  void cut(int64_t step);  // into stretches of whole steps

  int64_t count, length;
  int group_shift;
  int64_t stretch;
  int64_t stretches = 1;
  int rows_per_group = 1;
};

// More lanes would take too many registers once they are widened.
constexpr int kMostFoldedLanes = 8;

// Folds the last `axes` axes of what `terms` gives on `tensors`, and hands each result to `out`.
void enqueue_reduce(Dispatch& dispatch, const Fold& fold, const Expression& terms,
                    std::vector<Argument> tensors, int axes, const Part& out);

// The state of each stretch of each row of `in`, whose elements are of `dtype`. Null if rows are whole.
std::byte* enqueue_stretch_totals(Dispatch& dispatch, const Fold& fold, DType dtype, const Part& in,
                                  const Rows& rows);

}  // namespace sardonyx::cuda
