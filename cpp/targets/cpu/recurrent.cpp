// The Recurrent kernel. A block of units finishes its gates straight after their products, so a step is one
// pass over the packed weights.
#include "ir/fused/recurrent.h"

#include "targets/cpu/copy.h"
#include "targets/cpu/isa/recurrent.h"
#include "targets/cpu/matmul/panels.h"

namespace sardonyx::cpu {
namespace {

enum : uint8_t { kGates, kWeights, kHidden, kMemory, kExtra, kLengths };

// Below this many products for each thread, meeting after every step costs more than it saves.
constexpr int64_t kLeastSharedStep = 16 << 10;
// With fewer rows each, threads that divide the batch would all wait on the same weights.
constexpr int64_t kLeastRowsAlone = 6;

// Weights up to this size stay in any core's own cache, so threads lose nothing by each reading them all.
constexpr size_t kCachedWeightBytes = 256 << 10;

// Narrow panels share out evenly, and give the tallest tiles.
constexpr int kPanelVectors = 2;
// A block is so many panels of every gate, by so many rows: its sums are finished while they are in L1. Four
// panels are what a single row needs for enough independent sums.
constexpr int64_t kBlockPanels = 4;
constexpr int64_t kBlockRows = 2 * kRowMultiple;

void copy_floats(const Machine& machine, std::initializer_list<int64_t> shape, const void* from,
                 const int64_t* from_strides, void* to, std::initializer_list<int64_t> to_strides) {
  copy_strided(machine, shape, sizeof(float), static_cast<const std::byte*>(from), from_strides,
               static_cast<std::byte*>(to), to_strides.begin());
}

// weights[D, G * H, H] as a matrix of [H, H] for each direction and gate.
MatrixLayout layout_of(const Argument& weights, ir::Cell cell) {
  const int64_t units = weights.shape[2];
  MatrixLayout layout{.depth = units, .columns = units, .strides = {weights.strides[2], weights.strides[1]}};
  layout.matrices.push({weights.shape[0], {weights.strides[0]}});
  layout.matrices.push({ir::gate_count(cell), {units * weights.strides[1]}});
  return layout;
}

// One launch: the states, padded to whole panels, and the steps over them.
class Recurrence {
 public:
  Recurrence(const ir::Recurrent& layer, const Launch& launch, const Panels& weights,
             const ProductLoop& product, Stream& stream)
      : layer_(layer),
        launch_(launch),
        machine_(stream.machine()),
        loops_(loops<RecurrentLoops>(machine_.isa)),
        weights_(weights),
        product_(product),
        sums_(stream.thread_scratch(ir::gate_count(layer.cell) * kBlockRows * kBlockPanels * weights.width *
                                    sizeof(float))),
        steps_(launch.outputs[0].shape[0]),
        batch_(launch.outputs[0].shape[1]),
        directions_(launch.outputs[0].shape[2]),
        units_(launch.outputs[0].shape[3]),
        pitch_(weights.per_matrix * weights.width),
        state_size_(directions_ * batch_ * pitch_) {
    const Argument& gates = launch.inputs[kGates];
    const bool gathers_gates = gates.strides[3] != 1 && gates.shape[3] > 1;
    const int64_t cleared = kStates * state_size_ + directions_ * kExtraRows * pitch_;
    const size_t bytes = (cleared + (gathers_gates ? element_count(gates.shape) : 0)) * sizeof(float);
    const size_t length_bytes = divide_up(batch_ * sizeof(int64_t), kAlignment) * kAlignment;
    std::byte* scratch = stream.shared_scratch(length_bytes + bytes);
    lengths_ = reinterpret_cast<int64_t*>(scratch);
    states_ = reinterpret_cast<float*>(scratch + length_bytes);
    std::fill_n(states_, cleared, 0.0f);

    gates_ = reinterpret_cast<const float*>(gates.data);
    std::copy_n(gates.strides.begin(), 3, gate_strides_);
    if (gathers_gates) {
      gates_ = states_ + cleared;
      gate_strides_[2] = gates.shape[3];
      gate_strides_[1] = gate_strides_[2] * directions_;
      gate_strides_[0] = gate_strides_[1] * batch_;
      copy_floats(machine_, {steps_, batch_, directions_, gates.shape[3]}, gates.data, gates.strides.data(),
                  states_ + cleared, {gate_strides_[0], gate_strides_[1], gate_strides_[2], 1});
    }
    load_state(kHidden, 0);
    load_state(kMemory, kMemoryState);
    if (const Argument& extra = launch.inputs[kExtra]; has(kExtra)) {
      const int64_t from[] = {extra.strides[0], units_ * extra.strides[1], extra.strides[1]};
      copy_floats(machine_, {directions_, extra.shape[1] / units_, units_}, extra.data, from, state(kStates),
                  {kExtraRows * pitch_, pitch_, 1});
    }
    for (int64_t row = 0; has(kLengths) && row < batch_; ++row) {
      lengths_[row] = reinterpret_cast<const int64_t*>(
          launch.inputs[kLengths].data)[row * launch.inputs[kLengths].strides[0]];
    }
  }

  void run() const {
    ThreadPool& pool = *machine_.pool;
    const int64_t threads = pool.threads();
    const int64_t bands = std::clamp<int64_t>(batch_ / kLeastRowsAlone, 1, divide_up(threads, directions_));
    const int64_t work = directions_ * batch_ * ir::gate_count(layer_.cell) * units_ * units_;
    const int64_t panels = weights_.per_matrix;
    const int64_t parts = std::min({threads / directions_, panels, work / directions_ / kLeastSharedStep});
    if (parts > bands ||
        (parts == bands && parts > 1 && weights_.bytes() > kCachedWeightBytes * directions_)) {
      // The threads divide each step, and each keeps its part of the weights in its own cache.
      for_each_stage([&](int64_t turn, CellStage stage) {
        pool.run(directions_ * parts, [&](int64_t task, int thread) {
          const int64_t part = task % parts;
          step(turn, stage, {task / parts, panels * part / parts, panels * (part + 1) / parts, 0, batch_},
               thread);
        });
      });
    } else {
      pool.run(directions_ * bands, [&](int64_t task, int thread) {
        const int64_t band = task % bands;
        const Share share{task / bands, 0, panels, batch_ * band / bands, batch_ * (band + 1) / bands};
        for_each_stage([&](int64_t turn, CellStage stage) { step(turn, stage, share, thread); });
      });
    }
    store_state(steps_ % 2, 1);
    if (has(kMemory)) store_state(kMemoryState, 2);
  }

 private:
  // The hidden state of even turns and of odd ones come first, and the layer's `extra` last.
  enum : uint8_t { kMemoryState = 2, kResetState, kStates };
  static constexpr int64_t kExtraRows = 3;
  static constexpr int64_t kFloatBytes = sizeof(float);

  struct Share {
    int64_t direction, first_panel, end_panel, first_row, end_row;
  };

  bool has(int input) const { return launch_.inputs[input].dtype != DType::Undefined; }
  float* state(int64_t index) const { return states_ + index * state_size_; }

  void load_state(int input, int index) const {
    if (!has(input)) return;
    const Argument& from = launch_.inputs[input];
    copy_floats(machine_, {directions_, batch_, units_}, from.data, from.strides.data(), state(index),
                {batch_ * pitch_, pitch_, 1});
  }
  void store_state(int64_t index, int output) const {
    const int64_t from[] = {batch_ * pitch_, pitch_, 1};
    copy_floats(machine_, {directions_, batch_, units_}, state(index), from, launch_.outputs[output].data,
                {batch_ * units_, units_, 1});
  }

  template <class Body>
  void for_each_stage(const Body& body) const {
    using enum CellStage;
    const bool staged = layer_.cell == ir::Cell::Gated && !layer_.reset_last;
    const CellStage last = layer_.cell == ir::Cell::Simple          ? Simple
                           : layer_.cell == ir::Cell::LongShortTerm ? LongShortTerm
                           : staged                                 ? CandidateAlone
                                                                    : Gated;
    for (int64_t turn = 0; turn < steps_; ++turn) {
      if (staged) body(turn, GatesAlone);
      body(turn, last);
    }
  }

  void step(int64_t turn, CellStage stage, const Share& share, int thread) const {
    const int64_t blocks = divide_up(share.end_panel - share.first_panel, kBlockPanels);
    for (int64_t i = 0; i < blocks; ++i) {
      // Going back and forth, weights that overflow the cache are still partly in it.
      const int64_t panel = share.first_panel + (turn % 2 ? blocks - 1 - i : i) * kBlockPanels;
      for (int64_t row = share.first_row; row < share.end_row; row += kBlockRows) {
        const Share block{share.direction, panel, std::min(panel + kBlockPanels, share.end_panel), row,
                          std::min(row + kBlockRows, share.end_row)};
        step_block(turn, stage, block, sums_.of<float>(thread));
      }
    }
  }

  void step_block(int64_t turn, CellStage stage, const Share& block, float* sums) const {
    const int64_t direction = block.direction;
    const int64_t row = block.first_row;
    const int64_t rows = block.end_row - row;
    const int64_t first = block.first_panel * weights_.width;
    const int64_t count = std::min(block.end_panel * weights_.width, units_) - first;
    const int64_t width = round_up(count, product_.lanes);
    const int64_t at = (direction * batch_ + row) * pitch_;
    const int gates = ir::gate_count(layer_.cell);
    const bool second = stage == CellStage::CandidateAlone;
    Product product{.a = state(second ? +kResetState : turn % 2) + at,
                    .a_pitch = pitch_ * kFloatBytes,
                    .b_pitch = weights_.step_bytes,
                    .panel_pitch = weights_.panel_bytes,
                    .panel_vectors = kPanelVectors,
                    .c_pitch = width * kFloatBytes,
                    .rows = rows,
                    .columns = width,
                    .depth = units_};
    for (int gate = second ? 2 : 0; gate < (stage == CellStage::GatesAlone ? 2 : gates); ++gate) {
      product.b = weights_.at(direction * gates + gate, block.first_panel);
      product.c = sums + gate * rows * width;
      product_.multiply(product);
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
  const Machine& machine_;
  const RecurrentLoops& loops_;
  const Panels& weights_;
  const ProductLoop& product_;
  Scratch sums_;
  int64_t steps_, batch_, directions_, units_, pitch_, state_size_;
  float* states_;
  int64_t* lengths_;
  const float* gates_;
  int64_t gate_strides_[3];
};

// Narrow weights stay narrow where the product widens them in registers.
FactorTypes types_for(DType weights, Isa isa) {
  const FactorTypes compact(DType::Float32, weights, isa);
  return compact.packed_loop->multiply ? compact : FactorTypes(DType::Float32, weights, isa, /*plain=*/true);
}

class RecurrentKernel final : public Kernel {
 public:
  RecurrentKernel(const ir::Node& node, const Machine& machine)
      : layer_(*node.as<ir::Recurrent>()),
        types_(types_for(node.inputs[kWeights].dtype(), machine.isa)),
        panel_width_(kPanelVectors * types_.packed_loop->lanes) {
    if (const std::optional<Argument> view = static_view(node.inputs[kWeights])) {
      packed_ = pack_constant(node.inputs[kWeights], layout_of(*view, layer_.cell), types_, panel_width_,
                              *machine.pool);
    }
  }

  bool holds_input(size_t index) const override { return index == kWeights && packed_; }

 private:
  void execute(const Launch& launch, Stream& stream) const override {
    if (packed_) return Recurrence(layer_, launch, *packed_, *types_.packed_loop, stream).run();
    const Argument& weights = launch.inputs[kWeights];
    const MatrixLayout layout = layout_of(weights, layer_.cell);
    Panels panels(layout, types_, panel_width_);
    panels.buffer = allocate_host(panels.bytes());
    panels.data = panels.buffer->data;
    pack(weights.data, weights.dtype, layout, types_, panels, stream.pool());
    Recurrence(layer_, launch, panels, *types_.packed_loop, stream).run();
  }

  const ir::Recurrent& layer_;
  FactorTypes types_;
  int64_t panel_width_;
  std::shared_ptr<const Panels> packed_;
};

const KernelRegistration registration(typeid(ir::Recurrent), make_kernel<RecurrentKernel>,
                                      [](const ir::Primitive&, const ir::Values& inputs) {
                                        return inputs[kGates].dtype() == DType::Float32;
                                      });

}  // namespace
}  // namespace sardonyx::cpu
