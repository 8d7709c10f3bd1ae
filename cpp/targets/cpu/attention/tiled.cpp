// Attention as two products for each block of queries.
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/interruption.h"
#include "targets/cpu/attention/attention.h"
#include "targets/cpu/gemm/packing.h"
#include "targets/cpu/reduce/isa/rows.h"

namespace sardonyx::cpu {
namespace {

// The scores of a block should stay in L1 with a panel of keys; past that, more rows share each panel.
constexpr int64_t kBlockQueries = 2 * kRowMultiple;
// The multiply-adds that are worth handing to another thread.
constexpr int64_t kTiledGrain = 1 << 16;

class TiledAttention final : public Command, AttentionSizes {
  using K = AttentionKernel;

 public:
  TiledAttention(const AttentionKernel& kernel, const Launch& launch)
      : AttentionSizes(launch),
        kernel_(kernel),
        launch_(launch),
        epilogue_(kernel.epilogue, launch),
        // Two vectors divide the usual head sizes and lengths, and make the tallest tile.
        keys_({.depth = depth, .columns = keys}, kernel.types, 2 * kernel.types.loop->lanes),
        values_({.depth = keys, .columns = width}, kernel.types, keys_.width),
        blocks_per_head_(divide_up(queries, kBlockQueries)),
        blocks_(batches * heads * blocks_per_head_),
        threads_(std::min<int64_t>(blocks_, kernel.machine_.threads())),
        softmax_(loops<RowLoops>(kernel.types.isa).softmax[0]) {
    const auto suits_registers = [](const Argument& x) {
      return x.dtype == DType::Undefined || (x.dtype == DType::Float32 && x.strides[3] == 1);
    };
    while (first_late_ <= K::kMask && kernel.softcap <= 0 && suits_registers(launch.inputs[first_late_]))
      ++first_late_;
    packed_group_ = layout_.add<int64_t>(1, threads_);
    key_memory_ = layout_.add(keys_.bytes(), threads_);
    value_memory_ = layout_.add(values_.bytes(), threads_);
    queries_ = layout_.add<float>(kBlockQueries * depth, threads_);
    scores_ = layout_.add<float>((kBlockQueries + 1) * (keys + 1), threads_);
    results_ = layout_.add<float>(kBlockQueries * width, threads_);
  }

  std::string describe() const override { return cat("tiled", launch_.sizes.empty() ? "" : ", causal"); }

 private:
  // Queries [first, first + count) of one head, which see no key from `keys` on.
  struct Block {
    int64_t batch, head, first, count, keys;
    int64_t pitch;  // of its scores, among which a sink comes last
  };

  void execute(const ScratchMemory& scratch) override {
    epilogue_.take_addresses();
    for (int thread = 0; thread < threads_; ++thread) *packed_group_.in(scratch, thread) = -1;
    const int64_t block_cost = std::min(kBlockQueries, queries) * keys * (depth + width);
    const InterruptionPoll run_poll;
    kernel_.machine_.pool->split(
        blocks_, kTiledGrain / (block_cost + 1) + 1, [&](int64_t begin, int64_t end, int thread) {
          InterruptionPoll poll = run_poll;
          Panels key_panels = keys_, value_panels = values_;
          key_panels.data = key_memory_.in(scratch, thread);
          value_panels.data = value_memory_.in(scratch, thread);
          for (int64_t index = begin; index < end; ++index) {
            poll.after(block_cost);
            const int64_t head = index / blocks_per_head_, first = index % blocks_per_head_ * kBlockQueries;
            const int64_t count = std::min(kBlockQueries, queries - first);
            const int64_t seen = std::clamp<int64_t>(seen_by(first + count - 1), 1, keys);
            const Block block{head / heads, head % heads, first,
                              count,        seen,         seen + K::sink_of(launch_, 0).has_value()};
            if (std::exchange(*packed_group_.in(scratch, thread), head / sharing) != head / sharing) {
              pack(K::kKey, block, depth, keys, key_panels);
              pack(K::kValue, block, keys, width, value_panels);
            }
            float* const scores = scores_.in(scratch, thread);
            score(block, key_panels, queries_.in(scratch, thread), scores);
            weigh(block, scores);
            mix(block, scores, value_panels, results_.in(scratch, thread));
          }
        });
  }

  void pack(int input, const Block& block, int64_t rows, int64_t columns, const Panels& panels) const {
    const Argument& array = launch_.inputs[input];
    BlockStrides strides{array.strides[2], array.strides[3]};
    if (input == K::kKey) std::swap(strides.row, strides.column);
    ThreadPool caller_alone(1);
    cpu::pack(array.data + offset_of(array, block.batch, block.head / sharing, 0) * size_of(array.dtype),
              array.dtype, {.depth = rows, .columns = columns, .strides = strides}, kernel_.types, panels,
              caller_alone);
  }

  void score(const Block& block, const Panels& key_panels, float* rows, float* scores) const {
    kernel_.read(launch_, K::kQuery,
                 offset_of(launch_.inputs[K::kQuery], block.batch, block.head, block.first), block.count,
                 rows, depth);
    kernel_.loops.scale(rows, *reinterpret_cast<const float*>(launch_.inputs[K::kScale].data),
                        block.count * depth, rows);
    GemmCall call{.a = rows,
                  .a_pitch = depth * kFloat,
                  .c = scores,
                  .c_pitch = block.pitch * kFloat,
                  .rows = block.count,
                  .columns = block.keys,
                  .depth = depth};
    for (int input = K::kBias; input < first_late_; ++input) {
      const Argument& mask = launch_.inputs[input];
      if (mask.dtype == DType::Undefined) continue;
      call.epilogue.addends[call.epilogue.addend_count++] = {
          reinterpret_cast<const float*>(mask.data) + offset_of(mask, block.batch, block.head, block.first),
          mask.strides[2]};
    }
    key_panels.aim(call, 0, 0);
    key_panels.loop->multiply(call);
  }

  // Turns scores into weights.
  void weigh(const Block& block, float* scores) const {
    const std::optional<float> sink = K::sink_of(launch_, block.head);
    for (int64_t i = 0, query = block.first; i < block.count; ++i, ++query) {
      float* const row = scores + i * block.pitch;
      kernel_.apply_masks(launch_, first_late_,
                          {block.batch, block.head, query, 0, block.keys, seen_by(query)},
                          scores + kBlockQueries * block.pitch, row);
      if (sink) row[block.keys] = *sink;
    }
    softmax_({.data = scores, .pitch = block.pitch, .count = block.count, .length = block.pitch}, scores,
             false);
    for (int64_t row = 0; kernel_.zero_nan_rows && row < block.count; ++row) {
      float* const weights = scores + row * block.pitch;
      if (std::isnan(weights[0])) std::fill_n(weights, block.keys, 0.0f);  // one NaN makes the whole row NaN
    }
  }

  void mix(const Block& block, const float* weights, const Panels& value_panels, float* buffer) const {
    const int64_t row = (block.batch * queries + block.first) * heads + block.head;
    const Epilogue::Sums sums = epilogue_.sums_at(row, 0, buffer, width, heads);
    GemmCall call{.a = weights,
                  .a_pitch = block.pitch * kFloat,
                  .c = sums.data,
                  .c_pitch = sums.pitch,
                  .rows = block.count,
                  .columns = width,
                  .depth = block.keys,
                  .epilogue = epilogue_.tile_epilogue(row, 0, heads),
                  .footprint = footprint_of(block, row)};
    value_panels.aim(call, 0, 0);
    value_panels.loop->multiply(call);
    epilogue_.store(sums, row, block.count, 0, width);
  }

  // The block's results, and its share of what the next head will read: short runs that lie far apart.
  Footprint footprint_of(const Block& block, int64_t row) const {
    Footprint footprint;
    const auto add = [&](const Argument& array, int64_t offset, int64_t pitch) {
      const int64_t bytes = size_of(array.dtype);
      if (array.strides.back() == 1)
        footprint.arrays[footprint.count++] = {array.data + offset * bytes, pitch * bytes, bytes};
    };
    add(launch_.outputs[0], row * width, heads * width);
    const bool wraps = block.head + 1 == heads;
    const int64_t head = wraps ? 0 : block.head + 1;
    for (int input = 0; input < (head % sharing == 0 ? 3 : 1); ++input) {
      const Argument& array = launch_.inputs[input];
      add(array, offset_of(array, block.batch + wraps, input == 0 ? head : head / sharing, block.first),
          array.strides[2]);
    }
    return footprint;
  }

  static constexpr int64_t kFloat = sizeof(float);

  const AttentionKernel& kernel_;
  const Launch& launch_;
  Epilogue epilogue_;
  Panels keys_, values_;  // without data
  int64_t blocks_per_head_, blocks_, threads_;
  void (*softmax_)(const Rows&, void*, bool);
  int first_late_ = K::kBias;      // the inputs before it are added in registers
  Scratch<int64_t> packed_group_;  // whose keys and values a thread has in its panels
  Scratch<> key_memory_, value_memory_;
  Scratch<float> queries_, scores_, results_;
};

}  // namespace

std::unique_ptr<runtime::Command> tiled_attention(const AttentionKernel& kernel, const Launch& launch) {
  return std::make_unique<TiledAttention>(kernel, launch);
}

}  // namespace sardonyx::cpu
