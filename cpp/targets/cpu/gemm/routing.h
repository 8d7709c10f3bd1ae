// Which matrix of a table each batch of a gathered product takes, and the rows that share one.
#pragma once

#include "targets/cpu/gemm/gemm.h"
#include "targets/cpu/indexing/indexing.h"

namespace sardonyx::cpu {

// Part of a command, which must not move.
class Routing {
 public:
  // Of the factor, whose table's axis follows its batch axes.
  Routing(const Shape& shape, const Shape& strides, const Argument& indices, ScratchLayout& layout);

  // Takes the shape of all rows as one batch. Gives it as many batches as there may be runs, and room for a
  // run that is longer than most.
  void prepare_to_sort(GemmShape& shape, ScratchLayout& layout);
  bool sorts() const { return longest_ > 0; }
  // Where each batch's matrix begins. InputError for an index that is out of range.
  const int64_t* resolve(const ScratchMemory& scratch) const;
  // After that: the rows in the order of their matrices, and the runs that share one.
  std::pair<const int64_t*, std::span<const RowRun>> sort(const ScratchMemory& scratch) const;

 private:
  Argument table_;
  Indexing indexing_;
  Nest<kOneIndexArrays> batches_;
  int64_t rows_ = 0;     // of a batch
  int64_t longest_ = 0;  // where a run is cut, so that a popular matrix is not left to one thread
  Scratch<int64_t> origins_, order_;
  Scratch<RowRun> runs_;
};

}  // namespace sardonyx::cpu
