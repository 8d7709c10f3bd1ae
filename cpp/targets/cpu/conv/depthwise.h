// One filter for each channel, which reads that channel or its small group.
#pragma once

#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/conv/isa/depthwise.h"
#include "targets/cpu/gemm/epilogue.h"
#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {

// Part of a command. A task is a run of one output line, or some channels of several short lines.
class Depthwise {
 public:
  // With fewer channels than lanes, so many pixels of a line are taken as one with that many more channels.
  // Otherwise 1. Above 1, lines must be staged with their padding, and all sums go through the epilogue's
  // store.
  static int64_t fold_of(const Geometry& geometry, const GemmTypes& types);

  // The weights are a single panel. `shared` has the group and the padding.
  Depthwise(const Geometry& geometry, const GemmTypes& types, const Panels& weights,
            const DepthwiseCall& shared, int64_t fold, const Epilogue& epilogue, ThreadPool& pool,
            ScratchLayout& layout);
  void run(const ScratchMemory& scratch) const;

 private:
  const std::byte* fold_weights(std::byte* to) const;
  void run_task(int64_t task, const std::byte** lines, const std::byte* weights, std::byte* buffer) const;

  const Geometry& geometry_;
  const GemmTypes& types_;
  const Panels& weights_;
  const Epilogue& epilogue_;
  ThreadPool& pool_;
  DepthwiseCall call_;  // of a whole task, without its place
  void (*convolve_)(const DepthwiseCall&);
  int64_t fold_, runs_, bands_, tasks_;
  Scratch<const std::byte*> lines_;
  Scratch<> sums_, folded_weights_;
};

}  // namespace sardonyx::cpu
