// Attention with few queries for each key head, as in decoding. Its time is that of reading the keys and
// values once, so they are read where they lie, ahead of their use, and threads share even one head's.
#pragma once

#include "targets/cpu/isa/attention.h"
#include "targets/cpu/program.h"
#include "targets/cpu/reader.h"

namespace sardonyx::cpu {

class DecodingAttention {
 public:
  DecodingAttention(const ir::Node& node, Isa isa);

  static bool suits(const Launch& launch);
  void run(const Launch& launch, const Epilogue& epilogue, Stream& stream) const;

 private:
  class Run;

  bool zero_nan_rows_;
  Reader query_reader_;
  Reader key_reader_;
  Reader value_reader_;
  Reader mask_reader_;
  const AttentionLoops& loops_;
};

}  // namespace sardonyx::cpu
