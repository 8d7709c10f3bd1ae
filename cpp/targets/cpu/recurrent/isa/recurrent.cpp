#include "targets/cpu/recurrent/isa/recurrent.h"

#include "targets/cpu/elementwise/isa/math.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kFloats = kLanes<float>;

[[gnu::noinline]] Floats activate_unusual(const ir::Activation& function, Floats x) {
  using enum ir::Activation::Kind;
  const auto alpha = static_cast<float>(function.alpha);
  const auto beta = static_cast<float>(function.beta);
  switch (function.kind) {
    case Sigmoid: return sigmoid(x);
    case Tanh: return tanh(x);
    case Relu: return max(x, Floats{});
    case Affine: return x * alpha + beta;
    case LeakyRelu: return x < 0 ? x * alpha : x;
    case ThresholdedRelu: return x < alpha ? Floats{} : x;
    case ScaledTanh: return tanh(x * beta) * alpha;
    case HardSigmoid: return min(max(x * alpha + beta, Floats{}), splat(1.0f));
    case Elu: return x < 0 ? expm1(x) * alpha : x;
    case Softsign: return x / (abs(x) + 1.0f);
    case Softplus: break;
  }
  return max(x, Floats{}) + log1p(exp(-abs(x)));
}

// One vector of one row.
struct Cells {
  const CellStep& step;
  int64_t unit;
  int64_t count;  // of the lanes that are units
  int64_t at;     // in the states
  const float* inputs;
  const float* sums;
  int64_t sums_pitch;

  SARDONYX_VECTOR_INLINE Floats input(int gate) const {
    const float* from = inputs + gate * step.units;
    return count == kFloats ? load(from) : load_first(from, count);
  }
  SARDONYX_VECTOR_INLINE Floats sum(int gate) const { return load(sums + gate * sums_pitch); }
  SARDONYX_VECTOR_INLINE Floats total(int gate) const { return input(gate) + sum(gate); }
  SARDONYX_VECTOR_INLINE Floats extra(int gate) const { return load(step.extra + gate * step.pitch + unit); }
  SARDONYX_VECTOR_INLINE Floats clipped(Floats x) const {
    return min(max(x, splat(-step.clip)), splat(step.clip));
  }
  SARDONYX_VECTOR_INLINE Floats gate(Floats x) const {
    const ir::Activation& function = step.activations[0];
    return function.kind == ir::Activation::Kind::Sigmoid ? sigmoid(clipped(x))
                                                          : activate_unusual(function, clipped(x));
  }
  SARDONYX_VECTOR_INLINE Floats squashed(int index, Floats x) const {
    const ir::Activation& function = step.activations[index];
    return function.kind == ir::Activation::Kind::Tanh ? tanh(x) : activate_unusual(function, x);
  }
  SARDONYX_VECTOR_INLINE Floats peeping(int index, Floats memory) const {
    return gate(step.extra ? total(index) + extra(index) * memory : total(index));
  }

  SARDONYX_VECTOR_INLINE Floats long_short_term() const {
    const Floats old = load(step.memory + at);
    const Floats admitted = peeping(0, old);
    const Floats kept = step.coupled_gates ? 1.0f - admitted : peeping(2, old);
    const Floats memory = kept * old + admitted * squashed(1, clipped(total(3)));
    store(step.memory + at, memory);
    return peeping(1, memory) * squashed(2, memory);
  }

  SARDONYX_VECTOR_INLINE Floats gated(Floats old) const {
    Floats update, candidate;
    if (step.stage == CellStage::CandidateAlone) {
      update = load(step.memory + at);
      candidate = total(2);
    } else {
      update = gate(total(0));
      const Floats reset = gate(total(1));
      if (step.stage == CellStage::GatesAlone) {
        store(step.memory + at, update);
        store(step.reset_hidden + at, reset * old);
        return old;
      }
      candidate = input(2) + reset * (sum(2) + extra(0));
    }
    return (1.0f - update) * squashed(1, clipped(candidate)) + update * old;
  }
};

void finish_cells(const CellStep& step) {
  using enum CellStage;
  const CellStage stage = step.stage;
  const int64_t width = (step.count + kFloats - 1) / kFloats * kFloats;
  for (int64_t row = 0; row < step.rows; ++row) {
    const bool running = !step.lengths || step.time < step.lengths[row];
    for (int64_t unit = 0; unit < width; unit += kFloats) {
      const Cells cells{step,
                        unit,
                        min<int64_t>(kFloats, step.count - unit),
                        row * step.pitch + unit,
                        step.inputs + row * step.input_pitch + unit,
                        step.sums + row * width + unit,
                        step.rows * width};
      Floats hidden = load(step.hidden + cells.at);
      if (running) {
        hidden = stage == LongShortTerm ? cells.long_short_term()
                 : stage == Simple      ? cells.squashed(0, cells.clipped(cells.total(0)))
                                        : cells.gated(hidden);
      }
      if (stage == GatesAlone) continue;
      store(step.next_hidden + cells.at, hidden);
      store_first(step.outputs + row * step.output_pitch + unit, running ? hidden : Floats{}, cells.count);
    }
  }
}

// The columns of a linear attention's state never meet, so a block of them stays in L1 for all the tokens.
constexpr int kStateVectors = 4;
constexpr int kStateBlock = kStateVectors * kFloats;

struct StateRow {
  Floats parts[kStateVectors];

  SARDONYX_VECTOR_INLINE void add(float factor, const StateRow& other) {
#pragma GCC unroll 4
    for (int v = 0; v < kStateVectors; ++v) parts[v] = fma(splat(factor), other.parts[v], parts[v]);
  }
  SARDONYX_VECTOR_INLINE void scale(float factor) {
#pragma GCC unroll 4
    for (Floats& part : parts) part *= factor;
  }
  void write(float* to, int64_t count) const { __builtin_memcpy(to, parts, count * sizeof(float)); }
};

// The sum of the state's rows, weighted by a vector.
StateRow read_state(const StateRow* state, int64_t depth, const float* vector, int64_t stride) {
  StateRow total{};
  for (int64_t i = 0; i < depth; ++i) total.add(vector[i * stride], state[i]);
  return total;
}

void attend_linearly(const LinearAttentionBlock& block) {
  auto* state = reinterpret_cast<StateRow*>(block.state);
  const int64_t depth = block.depth;
  for (int64_t token = 0; token < block.tokens; ++token) {
    const auto row = [&](const Strided& array) { return array.data + token * array.token; };
    const float* key = row(block.keys);
    for (int64_t i = 0; block.retention.data && i < depth; ++i)
      state[i].scale(row(block.retention)[i * block.retention.element]);
    float values[kStateBlock] = {};
    for (int64_t j = 0; j < block.columns; ++j) values[j] = row(block.values)[j * block.values.element];
    auto written = load_as<StateRow>(values);
    if (block.rate.data) {
      written.add(-1, read_state(state, depth, key, block.keys.element));
      written.scale(*row(block.rate));
    }
    for (int64_t i = 0; i < depth; ++i) state[i].add(key[i * block.keys.element], written);
    for (int64_t query = 0; query < block.query_count; ++query) {
      read_state(state, depth, row(block.queries) + query * block.query_stride, block.queries.element)
          .write(block.outputs + token * block.output_pitch + query * block.width, block.columns);
    }
    for (int64_t i = 0; block.states && i < depth; ++i) {
      state[i].write(block.states + token * block.states_pitch + i * block.width, block.columns);
    }
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(RecurrentLoops, {finish_cells, kStateBlock, attend_linearly})
