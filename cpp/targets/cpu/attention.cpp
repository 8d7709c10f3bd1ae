// Attention, a block of queries at a time: scores, mask, softmax and the product with the values all happen
// while the block is in the cache, so the whole matrix of scores never exists.
#include "ir/fused/attention.h"

#include <cmath>
#include <utility>

#include "core/error.h"
#include "targets/cpu/attention_decoding.h"
#include "targets/cpu/isa/attention.h"
#include "targets/cpu/isa/product.h"
#include "targets/cpu/isa/rows.h"
#include "targets/cpu/matmul/factors.h"
#include "targets/cpu/matmul/output.h"
#include "targets/cpu/program.h"
#include "targets/cpu/reader.h"

namespace sardonyx::cpu {
namespace {

// The scores of a block should stay in L1 with a panel of keys; past that, more rows share each panel.
constexpr int64_t kBlockRows = 2 * kRowMultiple;
// The multiply-adds that are worth handing to another thread.
constexpr int64_t kGrain = 1 << 16;

struct Sizes {
  explicit Sizes(const Launch& launch)
      : heads(launch.inputs[0].shape[1]),
        queries(launch.inputs[0].shape[2]),
        depth(launch.inputs[0].shape[3]),
        groups(launch.inputs[1].shape[1]),
        keys(launch.inputs[1].shape[2]),
        width(launch.inputs[2].shape[3]),
        sharing(heads / groups),
        blocks_per_head((queries + kBlockRows - 1) / kBlockRows),
        blocks_per_group(sharing * blocks_per_head) {}

  int64_t heads, queries, depth, groups, keys, width;
  int64_t sharing;  // query heads for each key head
  int64_t blocks_per_head;
  int64_t blocks_per_group;
};

// Queries [first, first + count) of one head, which see no key from `keys` on.
struct Block {
  int64_t batch, group, head, first, count, keys;
};

// One thread's scratch memory.
struct Workspace {
  int64_t* packed_group;  // whose keys and values are in the panels
  float* key_panels;
  float* value_panels;
  float* queries;
  float* scores;
  float* results;
  float* mask_row;
};

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const ir::Node& node, const Machine& machine)
      : zero_nan_rows_(node.as<ir::Attention>()->zero_nan_rows),
        has_epilogue_(!node.program.empty()),
        program_(node.program, DType::Float32, machine.isa),
        rounding_(RoundedEnding::match(node.program, node.operands, machine.isa)),
        query_reader_(node.inputs[0].dtype(), machine.isa),
        key_reader_(node.inputs[1].dtype(), machine.isa),
        value_reader_(node.inputs[2].dtype(), machine.isa),
        mask_reader_(node.inputs[4] ? node.inputs[4].dtype() : DType::Float32, machine.isa),
        product_(loops<ProductLoops>(machine.isa).by_arithmetic[0]),
        loops_(loops<AttentionLoops>(machine.isa)),
        softmax_(loops<RowLoops>(machine.isa).softmax[0]),
        // Two vectors divide the usual head sizes and lengths, and make the tallest tile.
        panel_(2 * product_.lanes),
        decoding_(node, machine.isa) {}

  std::string describe(const Launch& launch) const override {
    return cat(DecodingAttention::suits(launch) ? "keys in place" : "tiled",
               launch.sizes.empty() ? "" : ", causal");
  }

 private:
  void execute(const Launch& launch, Stream& stream) const override {
    const Epilogue epilogue(program_, launch);
    if (DecodingAttention::suits(launch)) return decoding_.run(launch, epilogue, stream);

    const Sizes sizes(launch);
    ScratchLayout layout;
    const auto packed_group = layout.add<int64_t>(1);
    const auto keys = layout.add<float>(round_up(sizes.keys, panel_) * sizes.depth),
               values = layout.add<float>(sizes.keys * round_up(sizes.width, panel_)),
               queries = layout.add<float>(kBlockRows * sizes.depth),
               scores = layout.add<float>(kBlockRows * sizes.keys),
               results = layout.add<float>(kBlockRows * sizes.width),
               mask_row = layout.add<float>(sizes.keys);
    const Scratch scratch = stream.thread_scratch(layout.bytes());
    for (int thread = 0; thread < stream.pool().threads(); ++thread)
      *packed_group.in(scratch.of(thread)) = -1;

    const int64_t blocks = launch.inputs[0].shape[0] * sizes.groups * sizes.blocks_per_group;
    const int64_t block_cost = std::min(kBlockRows, sizes.queries) * sizes.keys * (sizes.depth + sizes.width);
    stream.pool().split(blocks, kGrain / (block_cost + 1) + 1, [&](int64_t begin, int64_t end, int thread) {
      std::byte* const own = scratch.of(thread);
      const Workspace work{packed_group.in(own), keys.in(own),    values.in(own),  queries.in(own),
                           scores.in(own),       results.in(own), mask_row.in(own)};
      for (int64_t index = begin; index < end; ++index)
        attend(launch, sizes, block_at(launch, sizes, index), work, epilogue);
    });
  }

  static Block block_at(const Launch& launch, const Sizes& sizes, int64_t index) {
    const int64_t group = index / sizes.blocks_per_group;
    const int64_t within = index % sizes.blocks_per_group;
    const int64_t first = within % sizes.blocks_per_head * kBlockRows;
    Block block{group / sizes.groups,
                group % sizes.groups,
                group % sizes.groups * sizes.sharing + within / sizes.blocks_per_head,
                first,
                std::min(kBlockRows, sizes.queries - first),
                sizes.keys};
    if (!launch.sizes.empty())
      block.keys = std::max<int64_t>(last_seen(launch, block.first + block.count - 1) + 1, 1);
    block.keys = std::min(block.keys, sizes.keys);
    return block;
  }

  static int64_t last_seen(const Launch& launch, int64_t query) {
    return query + std::clamp(launch.sizes[0], -kMaxElements, kMaxElements);
  }

  static int64_t offset_of(const Argument& array, int64_t batch, int64_t head, int64_t row) {
    return batch * array.strides[0] + head * array.strides[1] + row * array.strides[2];
  }

  static std::byte* bytes(float* data) { return reinterpret_cast<std::byte*>(data); }

  void attend(const Launch& launch, const Sizes& sizes, const Block& block, const Workspace& work,
              const Epilogue& epilogue) const {
    // Without an epilogue, the results go straight to their rows of the output.
    const bool is_direct = !has_epilogue_;
    const int64_t first_row = (block.batch * sizes.queries + block.first) * sizes.heads + block.head;
    float* const results =
        is_direct ? reinterpret_cast<float*>(launch.outputs[0].data) + first_row * sizes.width : work.results;
    const int64_t pitch = is_direct ? sizes.heads * sizes.width : sizes.width;

    if (block.keys == 0) {
      for (int64_t row = 0; row < block.count; ++row) std::fill_n(results + row * pitch, sizes.width, 0.0f);
    } else {
      pack_group(launch, sizes, block, work);
      score(launch, sizes, block, work);
      weigh(launch, block, work);
      mix_values(launch, sizes, block, work, results, pitch);
    }
    if (rounding_ && rounding_->residual < 0) {
      return rounding_->loop.store(
          {.sums = results,
           .sum_pitch = pitch,
           .output = reinterpret_cast<uint16_t*>(launch.outputs[0].data) + first_row * sizes.width,
           .output_pitch = sizes.heads * sizes.width,
           .rows = block.count,
           .columns = sizes.width});
    }
    for (int64_t row = 0; !is_direct && row < block.count; ++row) {
      epilogue.store(results + row * pitch, pitch, first_row + row * sizes.heads, 1, 0, sizes.width);
    }
  }

  // `columns` columns of `rows` rows, as panels. The padding is zeroed, since stale subnormals would be slow.
  void pack(const Reader& reader, const Argument& array, int64_t offset, BlockStrides strides, int64_t rows,
            int64_t columns, float* panels) const {
    for (int64_t column = 0; column < columns; column += panel_, panels += rows * panel_) {
      const int64_t count = std::min(panel_, columns - column);
      if (count < panel_) std::fill_n(panels, rows * panel_, 0.0f);
      reader.copy(array.data, offset + column * strides.column, strides, rows, count, bytes(panels), panel_);
    }
  }

  void pack_group(const Launch& launch, const Sizes& sizes, const Block& block, const Workspace& work) const {
    if (std::exchange(*work.packed_group, block.batch * sizes.groups + block.group) ==
        block.batch * sizes.groups + block.group)
      return;
    const Argument& key = launch.inputs[1];
    const Argument& value = launch.inputs[2];
    if (sizes.depth > 0) {
      pack(key_reader_, key, offset_of(key, block.batch, block.group, 0), {key.strides[3], key.strides[2]},
           sizes.depth, sizes.keys, work.key_panels);
    }
    pack(value_reader_, value, offset_of(value, block.batch, block.group, 0),
         {value.strides[2], value.strides[3]}, sizes.keys, sizes.width, work.value_panels);
  }

  // A product whose B is panels of `held` rows.
  Product on_panels(const float* panels, int64_t held) const {
    constexpr auto kBytes = static_cast<int64_t>(sizeof(float));
    return {
        .b = panels, .b_pitch = panel_ * kBytes, .panel_pitch = held * panel_ * kBytes, .panel_vectors = 2};
  }

  static void set_sides(Product& product, const float* a, int64_t a_pitch, float* c, int64_t c_pitch,
                        int64_t rows, int64_t columns, int64_t depth) {
    product.a = a;
    product.a_pitch = a_pitch * static_cast<int64_t>(sizeof(float));
    product.c = c;
    product.c_pitch = c_pitch * static_cast<int64_t>(sizeof(float));
    product.rows = rows;
    product.columns = columns;
    product.depth = depth;
  }

  void score(const Launch& launch, const Sizes& sizes, const Block& block, const Workspace& work) const {
    if (sizes.depth == 0) return void(std::fill_n(work.scores, block.count * block.keys, 0.0f));
    const Argument& query = launch.inputs[0];
    query_reader_.copy(query.data, offset_of(query, block.batch, block.head, block.first),
                       {query.strides[2], query.strides[3]}, block.count, sizes.depth, bytes(work.queries),
                       sizes.depth);
    loops_.scale(work.queries, *reinterpret_cast<const float*>(launch.inputs[3].data),
                 block.count * sizes.depth, work.queries);

    Product product = on_panels(work.key_panels, sizes.depth);
    set_sides(product, work.queries, sizes.depth, work.scores, block.keys, block.count, block.keys,
              sizes.depth);
    if (adds_mask_in_registers(launch)) {
      const Argument& mask = launch.inputs[4];
      product.finish.addends[product.finish.addend_count++] = {
          reinterpret_cast<const float*>(mask.data) + offset_of(mask, block.batch, block.head, block.first),
          mask.strides[2]};
    }
    product_.multiply(product);
  }

  static bool adds_mask_in_registers(const Launch& launch) {
    const Argument& mask = launch.inputs[4];
    return mask.dtype == DType::Float32 && mask.strides[3] == 1 && launch.inputs[0].shape[3] > 0;
  }

  // Turns scores into weights.
  void weigh(const Launch& launch, const Block& block, const Workspace& work) const {
    const Argument& mask = launch.inputs[4];
    const bool masks = mask.dtype != DType::Undefined && !adds_mask_in_registers(launch);
    const void* mask_row = nullptr;
    int64_t mask_offset = 0;
    for (int64_t i = 0; i < block.count; ++i) {
      float* const scores = work.scores + i * block.keys;
      if (masks) {
        const int64_t offset = offset_of(mask, block.batch, block.head, block.first + i);
        if (std::exchange(mask_offset, offset) != offset || !mask_row) {
          mask_row =
              mask_reader_.read(mask.data, offset, {0, mask.strides[3]}, 1, block.keys, bytes(work.mask_row))
                  .data;
        }
        mask.dtype == DType::Bool ? loops_.hide(static_cast<const int32_t*>(mask_row), block.keys, scores)
                                  : loops_.add(static_cast<const float*>(mask_row), block.keys, scores);
      }
      if (launch.sizes.empty()) continue;
      const int64_t seen = std::clamp<int64_t>(last_seen(launch, block.first + i) + 1, 0, block.keys);
      std::fill(scores + seen, scores + block.keys, -INFINITY);
    }
    softmax_({.data = work.scores, .pitch = block.keys, .count = block.count, .length = block.keys},
             work.scores, false);
    for (int64_t row = 0; zero_nan_rows_ && row < block.count; ++row) {
      float* const weights = work.scores + row * block.keys;
      if (std::isnan(weights[0])) std::fill_n(weights, block.keys, 0.0f);  // one NaN makes the whole row NaN
    }
  }

  // The block's results, and its share of what the next head will read: short runs that lie far apart.
  static Footprint footprint_of(const Launch& launch, const Sizes& sizes, const Block& block) {
    Footprint footprint;
    const auto add = [&](const Argument& array, int64_t offset, int64_t pitch) {
      const int64_t width = size_of(array.dtype);
      if (array.strides.back() == 1)
        footprint.arrays[footprint.count++] = {array.data + offset * width, pitch * width, width};
    };
    const Argument& output = launch.outputs[0];
    add(output, ((block.batch * sizes.queries + block.first) * sizes.heads + block.head) * sizes.width,
        sizes.heads * sizes.width);
    const bool wraps = block.head + 1 == sizes.heads;
    const int64_t head = wraps ? 0 : block.head + 1;
    for (int input = 0; input < (head % sizes.sharing == 0 ? 3 : 1); ++input) {
      const Argument& array = launch.inputs[input];
      add(array, offset_of(array, block.batch + wraps, input == 0 ? head : head / sizes.sharing, block.first),
          array.strides[2]);
    }
    return footprint;
  }

  void mix_values(const Launch& launch, const Sizes& sizes, const Block& block, const Workspace& work,
                  float* results, int64_t pitch) const {
    Product product = on_panels(work.value_panels, sizes.keys);
    set_sides(product, work.scores, block.keys, results, pitch, block.count, sizes.width, block.keys);
    product.footprint = footprint_of(launch, sizes, block);
    product_.multiply(product);
  }

  bool zero_nan_rows_;
  bool has_epilogue_;
  CompiledProgram program_;
  std::optional<RoundedEnding> rounding_;
  Reader query_reader_;
  Reader key_reader_;
  Reader value_reader_;
  Reader mask_reader_;
  ProductLoop product_;
  const AttentionLoops& loops_;
  void (*softmax_)(const Rows&, void*, bool);
  int64_t panel_;
  DecodingAttention decoding_;
};

const KernelRegistration registration(typeid(ir::Attention), make_kernel<AttentionKernel>,
                                      [](const ir::Primitive&, const ir::Values& inputs) {
                                        return compute_type(inputs[0].dtype()) == DType::Float32;
                                      });

}  // namespace
}  // namespace sardonyx::cpu
