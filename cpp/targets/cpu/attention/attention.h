// The Attention kernel, and its two commands.
#pragma once

#include "ir/fused/attention.h"
#include "targets/cpu/attention/isa/attention.h"
#include "targets/cpu/gemm/epilogue.h"
#include "targets/cpu/gemm/types.h"
#include "targets/cpu/reduce/reader.h"

namespace sardonyx::cpu {

struct AttentionSizes {
  explicit AttentionSizes(const Launch& launch);
  int64_t seen_by(int64_t query) const { return query + 1 + causal_offset; }  // keys, from the first

  int64_t batches, heads, queries, depth, groups, keys, width;
  int64_t sharing;  // query heads for each key head
  int64_t causal_offset;
};

inline int64_t offset_of(const Argument& array, int64_t batch, int64_t head, int64_t row) {
  return batch * array.strides[0] + head * array.strides[1] + row * array.strides[2];
}

struct AttentionKernel final : Kernel {
  using enum ir::Attention::Input;
  // Some scores of one query.
  struct ScoreRun {
    int64_t batch, head, query, first_key, count;
    int64_t seen;  // how many of them the query sees
  };

  AttentionKernel(const ir::Node& node, const Machine& machine);
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override;

  // Rows of one head as float32, `pitch` apart.
  void read(const Launch& launch, int input, int64_t offset, int64_t rows, float* to, int64_t pitch) const;
  // Caps scaled scores and applies the inputs from `first_input` on, which is kBias at the least, up to the
  // mask. `buffer` has room for the run.
  void apply_masks(const Launch& launch, int first_input, const ScoreRun& run, float* buffer,
                   float* scores) const;
  static std::optional<float> sink_of(const Launch& launch, int64_t head);

  using Kernel::machine_;
  float softcap;
  bool zero_nan_rows;
  GemmTypes types;
  CompiledEpilogue epilogue;
  BlockConverter converters[3];
  Reader readers[2];  // of the bias and the mask
  const AttentionLoops& loops;
};

// A block of queries at a time: scores, mask, softmax and the product with the values all happen while the
// block is in the cache, so the whole matrix of scores never exists.
std::unique_ptr<runtime::Command> tiled_attention(const AttentionKernel& kernel, const Launch& launch);

// For few queries for each key head, as in decoding. Its time is that of reading the keys and values once, so
// they are read where they lie, ahead of their use, and threads share even one head's.
std::unique_ptr<runtime::Command> decoding_attention(const AttentionKernel& kernel, const Launch& launch);

// The keys are cut into spans, by their number alone. A task is one span of `bundle` key heads.
struct DecodingSplit {
  DecodingSplit(int64_t batches, int64_t groups, int64_t keys, bool is_interleaved, int threads);
  int64_t spans, bundle, tasks;
};

}  // namespace sardonyx::cpu
