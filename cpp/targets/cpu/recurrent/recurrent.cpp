// The Recurrent kernel. A block of units finishes its gates straight after their products, so a step is one
// pass over the packed weights.
#include "ir/fused/recurrent.h"

#include <utility>

#include "core/interruption.h"
#include "targets/cpu/elementwise/copy.h"
#include "targets/cpu/gemm/packing.h"
#include "targets/cpu/recurrent/isa/recurrent.h"

namespace sardonyx::cpu {
namespace {

enum : uint8_t { kGates, kWeights, kHidden, kMemory, kExtra, kLengths };

// Below this many products for each thread, meeting after every step costs more than it saves.
constexpr int64_t kLeastSharedStep = 16 << 10;
// With fewer rows each, threads that divide the batch would all wait on the same weights.
constexpr int64_t kLeastRowsAlone = 6;

// Narrow panels share out evenly, and give the tallest tiles.
constexpr int kPanelVectors = 2;
// A block is so many panels of every gate, by so many rows: its sums are finished while they are in L1. Four
// panels are what a single row needs for enough independent sums.
constexpr int64_t kBlockPanels = 4;
constexpr int64_t kBlockRows = 2 * kRowMultiple;

// weights[D, G * H, H] as a matrix of [H, H] for each direction and gate.
MatrixLayout layout_of(const Argument& weights, ir::Cell cell) {
  const int64_t units = weights.shape[2];
  MatrixLayout layout{.depth = units, .columns = units, .strides = {weights.strides[2], weights.strides[1]}};
  layout.matrices.push({weights.shape[0], {weights.strides[0]}});
  layout.matrices.push({ir::gate_count(cell), {units * weights.strides[1]}});
  return layout;
}

// The states, padded to whole panels, and the steps over them.
class Recurrence final : public Command {
 public:
  // Without data in `weights`, it packs them in each run.
  Recurrence(const ir::Recurrent& layer, const Launch& launch, const GemmTypes& types, Panels weights,
             const Machine& machine)
      : layer_(layer),
        launch_(launch),
        types_(types),
        machine_(machine),
        loops_(loops<RecurrentLoops>(machine.isa)),
        weights_(std::move(weights)),
        steps_(launch.outputs[0].shape[0]),
        batch_(launch.outputs[0].shape[1]),
        directions_(launch.outputs[0].shape[2]),
        units_(launch.outputs[0].shape[3]),
        pitch_(weights_.per_matrix * weights_.width),
        state_size_(directions_ * batch_ * pitch_),
        cleared_(kStates * state_size_ + directions_ * kExtraRows * pitch_) {
    const int64_t threads = machine.threads(), gate_count = ir::gate_count(layer.cell);
    sums_ = layout_.add<float>(gate_count * kBlockRows * kBlockPanels * weights_.width, threads);
    if (!weights_.buffer) packed_ = layout_.add(weights_.bytes());
    length_memory_ = layout_.add<int64_t>(batch_);

    const auto add_copy = [&](bool loads, int index, int64_t place, const Shape& shape, const Shape& given,
                              const Shape& ours) {
      (loads ? loads_ : stores_)
          .push_back({index,
                      place,
                      {machine, shape, sizeof(float), (loads ? given : ours).data(),
                       (loads ? ours : given).data()}});
    };
    const Argument& gates = launch.inputs[kGates];
    gate_strides_ = gates.strides;
    gathers_gates_ = gates.strides[3] != 1 && gates.shape[3] > 1;
    if (gathers_gates_)
      add_copy(true, kGates, cleared_, gates.shape, gates.strides,
               gate_strides_ = dense_strides(gates.shape));
    state_memory_ = layout_.add<float>(cleared_ + (gathers_gates_ ? element_count(gates.shape) : 0));
    const Shape shape{directions_, batch_, units_}, padded{batch_ * pitch_, pitch_, 1};
    if (has(kHidden)) add_copy(true, kHidden, 0, shape, launch.inputs[kHidden].strides, padded);
    add_copy(false, 1, steps_ % 2 * state_size_, shape, dense_strides(shape), padded);
    if (has(kMemory)) {
      add_copy(true, kMemory, kMemoryState * state_size_, shape, launch.inputs[kMemory].strides, padded);
      add_copy(false, 2, kMemoryState * state_size_, shape, dense_strides(shape), padded);
    }
    if (const Argument& extra = launch.inputs[kExtra]; has(kExtra)) {
      add_copy(true, kExtra, kStates * state_size_, {directions_, extra.shape[1] / units_, units_},
               {extra.strides[0], units_ * extra.strides[1], extra.strides[1]},
               {kExtraRows * pitch_, pitch_, 1});
    }

    bands_ = std::clamp<int64_t>(batch_ / kLeastRowsAlone, 1, divide_up(threads, directions_));
    parts_ = std::min({threads / directions_, weights_.per_matrix,
                       batch_ * gate_count * units_ * units_ / kLeastSharedStep});
    // Where the weights stay in each core's own cache, threads lose nothing by each reading them all.
    const bool is_cached = std::cmp_less_equal(weights_.bytes(), machine.caches.l2 / 2 * directions_);
    divides_steps_ = parts_ > bands_ || (parts_ == bands_ && parts_ > 1 && !is_cached);
  }

  std::string describe() const override {
    return divides_steps_ ? "threads divide each step" : "threads divide the batch";
  }

 private:
  void execute(const ScratchMemory& scratch) override {
    if (const Argument& given = launch_.inputs[kWeights]; !weights_.buffer) {
      weights_.data = packed_.in(scratch);
      pack(given.data, given.dtype, layout_of(given, layer_.cell), types_, weights_, *machine_.pool);
    }
    states_ = state_memory_.in(scratch);
    std::fill_n(states_, cleared_, 0.0f);
    for (const StateCopy& load : loads_) load.copy(launch_.inputs[load.index].data, states_ + load.place);
    gates_ =
        gathers_gates_ ? states_ + cleared_ : reinterpret_cast<const float*>(launch_.inputs[kGates].data);
    lengths_ = length_memory_.in(scratch);
    for (int64_t row = 0; has(kLengths) && row < batch_; ++row) {
      const Argument& lengths = launch_.inputs[kLengths];
      lengths_[row] = reinterpret_cast<const int64_t*>(lengths.data)[row * lengths.strides[0]];
    }
    run_steps(scratch);
    for (const StateCopy& store : stores_)
      store.copy(states_ + store.place, launch_.outputs[store.index].data);
  }

  void run_steps(const ScratchMemory& scratch) const {
    const int64_t panels = weights_.per_matrix;
    const InterruptionPoll poll;
    if (divides_steps_) {
      // Each thread keeps its part of the weights in its own cache.
      return for_each_stage(poll, [&](int64_t turn, CellStage stage) {
        machine_.pool->run(directions_ * parts_, [&](int64_t task, int thread) {
          const int64_t part = task % parts_;
          step(turn, stage, {task / parts_, panels * part / parts_, panels * (part + 1) / parts_, 0, batch_},
               sums_.in(scratch, thread));
        });
      });
    }
    machine_.pool->run(directions_ * bands_, [&](int64_t task, int thread) {
      const int64_t band = task % bands_;
      const Share share{task / bands_, 0, panels, batch_ * band / bands_, batch_ * (band + 1) / bands_};
      for_each_stage(
          poll, [&](int64_t turn, CellStage stage) { step(turn, stage, share, sums_.in(scratch, thread)); });
    });
  }

  // The hidden state of even turns and of odd ones come first, and the layer's `extra` last.
  enum : uint8_t { kMemoryState = 2, kResetState, kStates };
  static constexpr int64_t kExtraRows = 3;
  static constexpr int64_t kFloatBytes = sizeof(float);

  struct Share {
    int64_t direction, first_panel, end_panel, first_row, end_row;
  };
  // Between an input or an output and a place among the states.
  struct StateCopy {
    int index;
    int64_t place;
    StridedCopy copy;
  };

  bool has(int input) const { return launch_.inputs[input].dtype != DType::Undefined; }
  float* state(int64_t index) const { return states_ + index * state_size_; }

  template <class Body>
  void for_each_stage(InterruptionPoll poll, const Body& body) const {
    using enum CellStage;
    const bool staged = layer_.cell == ir::Cell::Gated && !layer_.reset_last;
    const CellStage last = layer_.cell == ir::Cell::Simple          ? Simple
                           : layer_.cell == ir::Cell::LongShortTerm ? LongShortTerm
                           : staged                                 ? CandidateAlone
                                                                    : Gated;
    for (int64_t turn = 0; turn < steps_; ++turn) {
      poll.after(ir::gate_count(layer_.cell) * state_size_ * pitch_);
      if (staged) body(turn, GatesAlone);
      body(turn, last);
    }
  }

  void step(int64_t turn, CellStage stage, const Share& share, float* sums) const {
    const int64_t blocks = divide_up(share.end_panel - share.first_panel, kBlockPanels);
    for (int64_t i = 0; i < blocks; ++i) {
      // Going back and forth, weights that overflow the cache are still partly in it.
      const int64_t panel = share.first_panel + (turn % 2 ? blocks - 1 - i : i) * kBlockPanels;
      for (int64_t row = share.first_row; row < share.end_row; row += kBlockRows) {
        const Share block{share.direction, panel, std::min(panel + kBlockPanels, share.end_panel), row,
                          std::min(row + kBlockRows, share.end_row)};
        step_block(turn, stage, block, sums);
      }
    }
  }

  void step_block(int64_t turn, CellStage stage, const Share& block, float* sums) const {
    const int64_t direction = block.direction;
    const int64_t row = block.first_row;
    const int64_t rows = block.end_row - row;
    const int64_t first = block.first_panel * weights_.width;
    const int64_t count = std::min(block.end_panel * weights_.width, units_) - first;
    const int64_t width = round_up(count, weights_.loop->lanes);
    const int64_t at = (direction * batch_ + row) * pitch_;
    const int gates = ir::gate_count(layer_.cell);
    const bool second = stage == CellStage::CandidateAlone;
    GemmCall call{.a = state(second ? +kResetState : turn % 2) + at,
                  .a_pitch = pitch_ * kFloatBytes,
                  .c_pitch = width * kFloatBytes,
                  .rows = rows,
                  .columns = width,
                  .depth = units_};
    for (int gate = second ? 2 : 0; gate < (stage == CellStage::GatesAlone ? 2 : gates); ++gate) {
      weights_.aim(call, direction * gates + gate, first);
      call.c = sums + gate * rows * width;
      weights_.loop->multiply(call);
    }

    const int64_t time = layer_.runs_backward(direction) ? steps_ - 1 - turn : turn;
    const bool has_extra = has(kExtra) || layer_.cell == ir::Cell::Gated;
    auto* outputs = reinterpret_cast<float*>(launch_.outputs[0].data);
    loops_.finish_cells(
        {.stage = stage,
         .activations = &layer_.activations[direction * ir::activation_count(layer_.cell)],
         .clip = static_cast<float>(layer_.clip),
         .coupled_gates = layer_.coupled_gates,
         .rows = rows,
         .count = count,
         .units = units_,
         .pitch = pitch_,
         .sums = sums,
         .extra = has_extra ? state(kStates) + direction * kExtraRows * pitch_ + first : nullptr,
         .inputs =
             gates_ + time * gate_strides_[0] + row * gate_strides_[1] + direction * gate_strides_[2] + first,
         .input_pitch = gate_strides_[1],
         .hidden = state(turn % 2) + at + first,
         .next_hidden = state(1 - turn % 2) + at + first,
         .memory = state(kMemoryState) + at + first,
         .reset_hidden = state(kResetState) + at + first,
         .outputs = outputs + ((time * batch_ + row) * directions_ + direction) * units_ + first,
         .output_pitch = directions_ * units_,
         .lengths = has(kLengths) ? lengths_ + row : nullptr,
         .time = time});
  }

  const ir::Recurrent& layer_;
  const Launch& launch_;
  const GemmTypes& types_;
  const Machine& machine_;
  const RecurrentLoops& loops_;
  Panels weights_;
  int64_t steps_, batch_, directions_, units_, pitch_, state_size_, cleared_;
  int64_t bands_, parts_;
  bool divides_steps_, gathers_gates_;
  Shape gate_strides_;
  std::vector<StateCopy> loads_, stores_;
  Scratch<float> sums_, state_memory_;
  Scratch<> packed_;
  Scratch<int64_t> length_memory_;
  // Of the run in progress.
  float* states_ = nullptr;
  int64_t* lengths_ = nullptr;
  const float* gates_ = nullptr;
};

class RecurrentKernel final : public Kernel {
 public:
  RecurrentKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        layer_(*node.as<ir::Recurrent>()),
        types_(DType::Float32, node.inputs[kWeights].dtype(), machine),
        panel_width_(kPanelVectors * types_.packed_loop->lanes) {
    if (const std::optional<Argument> view = static_view(node.inputs[kWeights]))
      packed_ = pack_constant(node.inputs[kWeights], layout_of(*view, layer_.cell), types_, panel_width_,
                              *machine.pool);
  }

  bool holds_input(size_t index) const override { return index == kWeights && packed_; }

  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    return std::make_unique<Recurrence>(
        layer_, launch, types_,
        packed_ ? *packed_ : Panels(layout_of(launch.inputs[kWeights], layer_.cell), types_, panel_width_),
        machine_);
  }

 private:
  const ir::Recurrent& layer_;
  GemmTypes types_;
  int64_t panel_width_;
  std::shared_ptr<const Panels> packed_;
};

const KernelRegistration recurrent_kernel(typeid(ir::Recurrent), make_kernel<RecurrentKernel>,
                                          [](const ir::Primitive&, const ir::Values& inputs) {
                                            return inputs[kGates].dtype() == DType::Float32;
                                          });

}  // namespace
}  // namespace sardonyx::cpu
