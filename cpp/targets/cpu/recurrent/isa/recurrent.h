// The inner loops of the layers that carry a state from step to step, in float32.
#pragma once

#include <cstdint>

#include "ir/fused/recurrent_cell.h"

namespace sardonyx::cpu {

// A GRU that resets its state before the product needs every reset gate first, so its step has two stages.
enum class CellStage : uint8_t { Simple, Gated, GatesAlone, CandidateAlone, LongShortTerm };

// The end of one step, for some units of some rows. Pointers are at the first of them. The states and `extra`
// have `pitch` between rows or gates, with room for whole vectors.
struct CellStep {
  CellStage stage;
  const ir::Activation* activations;
  float clip;
  bool coupled_gates;
  int64_t rows;
  int64_t count;  // of these units
  int64_t units;  // of the layer
  int64_t pitch;
  const float* sums;    // the state times the weights: [gates][rows][count rounded up to whole vectors]
  const float* extra;   // zeros if the layer has none, except that an LSTM's is then null
  const float* inputs;  // gates are `units` apart
  int64_t input_pitch;
  const float* hidden;
  float* next_hidden;
  float* memory;        // an LSTM's; between a GRU's stages, its update gate
  float* reset_hidden;  // between a GRU's stages
  float* outputs;
  int64_t output_pitch;
  const int64_t* lengths;  // may be null
  int64_t time;
};

struct Strided {
  const float* data;  // null if absent
  int64_t token;
  int64_t element;
};

// Every token, for one block of the columns of one head's state.
struct LinearAttentionBlock {
  int64_t tokens;
  int64_t depth;    // the state's rows
  int64_t columns;  // at most the width of a block
  float* state;     // [depth][block]
  Strided keys, values, retention, rate, queries;
  int64_t query_count;
  int64_t query_stride;
  int64_t width;  // of the whole state: the pitch of `outputs` between queries, and of `states` between rows
  float* outputs;
  int64_t output_pitch;
  float* states;  // may be null
  int64_t states_pitch;
};

struct RecurrentLoops {
  void (*finish_cells)(const CellStep&);
  int state_block;
  void (*attend_linearly)(const LinearAttentionBlock&);
};

}  // namespace sardonyx::cpu
