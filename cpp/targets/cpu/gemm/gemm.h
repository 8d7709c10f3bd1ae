// The one loop nest around the microkernels.
#pragma once

#include "targets/cpu/gemm/epilogue.h"
#include "targets/cpu/gemm/sources.h"

namespace sardonyx::cpu {

struct RowRun {
  int64_t first;
  int64_t count;
  int64_t batch = 0;  // whose B it meets
};

// Part of a command, as are its sources and its epilogue. Each sum is added up in order of depth, however the
// work is divided.
class Gemm {
 public:
  Gemm(const GemmShape& shape, const GemmTypes& types, const RowSource& a, const PanelSource& b,
       const Epilogue& epilogue, const Machine& machine, ScratchLayout& layout);

  void run(const ScratchMemory& scratch) const;
  // Only these rows, which count from the start of A and of the output. The shape is then a guess for the
  // blocking. Where all meet the same B, a thread keeps one panel while it goes through them.
  void run(std::span<const RowRun> runs, const ScratchMemory& scratch) const;
  std::string describe() const;

 private:
  // The block of A that a thread has at hand, which its next task mostly shares.
  struct Fetched {
    int64_t block;
    GemmCall call;
  };
  struct Buffers {
    std::byte* sums;
    std::byte* panel;
  };

  void run_block(GemmCall rows, RowRun run, int64_t first_panel, int64_t end_panel,
                 const Buffers& buffers) const;
  void run_inner_block(const GemmCall& rows, int64_t row, PanelSource::Place place, int64_t columns,
                       const Buffers& buffers) const;

  GemmShape shape_;
  const GemmTypes& types_;
  const RowSource& a_;
  const PanelSource& b_;
  const Epilogue& epilogue_;
  ThreadPool& pool_;
  Blocking blocking_;
  int threads_;      // that have scratch memory
  bool prefetches_;  // the epilogue's footprint
  Scratch<Fetched> fetched_;
  Scratch<> rows_, sums_, panel_;
};

}  // namespace sardonyx::cpu
