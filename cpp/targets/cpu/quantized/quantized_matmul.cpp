// The QuantizedMatMul kernel. Few rows meet the codes in registers; for many, each panel is dequantized into
// the cache and goes through the float product.
#include <atomic>

#include "core/error.h"
#include "ir/layout.h"
#include "targets/cpu/matmul/factors.h"
#include "targets/cpu/program.h"
#include "targets/cpu/quantized/weights.h"

namespace sardonyx::cpu {
namespace {

// Up to here, decoding again for each tile of rows costs less than writing the panel out.
constexpr int64_t kMostRowsInRegisters = 16;
// A block of rows stays in L2, and is tall enough to pay for dequantizing the weights again.
constexpr int64_t kBlockRows = 12 * kRowMultiple;
// The sums that wait for the epilogue, and a dequantized piece of a panel.
constexpr int64_t kSumsElements = 8 << 10;
constexpr int64_t kPieceElements = 8 << 10;
// Multiply-adds that are worth handing to another thread, counting a weight's load as so many rows.
constexpr int64_t kGrain = 192 << 10;
constexpr int64_t kRowsPerRead = 2;
constexpr int64_t kGrainElements = 8 << 10;

class QuantizedMatMulKernel final : public Kernel {
 public:
  QuantizedMatMulKernel(const ir::Node& node, const Machine& machine)
      : how_(*node.as<ir::QuantizedMatMul>()),
        loops_(loops<QuantizedLoops>(machine.isa)),
        float_product_(loops<ProductLoops>(machine.isa).by_arithmetic[static_cast<int>(Arithmetic::Float32)]),
        converter_(node.inputs[0].dtype(), DType::Float32, machine.isa),
        program_(node.program, DType::Float32, machine.isa),
        weights_(pack_constant_weights(node, machine)) {}

  bool holds_input(size_t index) const override { return index > 0 && weights_; }

  std::string describe(const Launch& launch) const override {
    if (!weights_) return "packs its weights in each run";
    const Shape& shape = launch.outputs[0].shape;
    const QuantizedProduct* product = choose(*weights_, element_count(shape) / shape.back());
    return cat(weights_->code == Code::Nibble ? 4 : 8, "-bit weights, ",
               product == &loops_.nibbles_by_int8 ? "int8 rows"
               : product                          ? "decoded in registers"
                                                  : "dequantized by panels");
  }

 private:
  // Null for the float product.
  const QuantizedProduct* choose(const QuantizedWeights& weights, int64_t rows) const {
    if (how_.may_round_input && weights.code == Code::Nibble) return &loops_.nibbles_by_int8;
    return rows <= kMostRowsInRegisters ? &loops_.by_code[static_cast<int>(weights.code)] : nullptr;
  }

  void execute(const Launch& launch, Stream& stream) const override {
    const std::vector<Argument>& inputs = launch.inputs;
    const std::shared_ptr<const QuantizedWeights> packed_now =
        weights_ ? nullptr : pack_weights(how_, inputs[1], inputs[2], inputs[3], stream.machine());
    const QuantizedWeights& weights = weights_ ? *weights_ : *packed_now;
    const QuantizedLayout& layout = weights.layout;
    const Argument& a = inputs[0];
    const Nest<1> places = nest_of(a.shape, a.strides, 0, a.shape.size() - 1);
    const int64_t rows = places.size(), depth = layout.block * layout.blocks;

    const int64_t element_bytes = round_up(rows * depth * 4, kAlignment);
    std::byte* const shared = stream.shared_scratch(element_bytes + 2 * rows * layout.blocks * 4);
    auto* const row_sums = reinterpret_cast<float*>(shared + element_bytes);
    const StagedRows staged{shared, row_sums, row_sums + rows * layout.blocks};
    const QuantizedProduct* product = choose(weights, rows);
    if (!stage(a, places, layout, product, staged, stream)) {
      product = nullptr;
      stage(a, places, layout, product, staged, stream);
    }

    const int64_t row_blocks = divide_up(rows, kBlockRows);
    const int64_t block_rows = std::min(rows, round_up(divide_up(rows, row_blocks), kRowMultiple));
    const int64_t width = weights.width, span = std::max<int64_t>(kSumsElements / (block_rows * width), 1);
    const int64_t sums_elements = block_rows * span * width, columns = launch.outputs[0].shape.back();
    const Scratch scratch = stream.thread_scratch((sums_elements + kPieceElements) * sizeof(float));
    const Epilogue epilogue(program_, launch);
    const auto run = [&](int64_t unit, int64_t end, int thread) {
      float* const sums = scratch.of<float>(thread);
      for (int64_t count = 0; unit < end; unit += count) {
        const int64_t row = unit / weights.panels * block_rows, first = unit % weights.panels;
        const int64_t height = std::min(block_rows, rows - row);
        count = std::min({span, end - unit, weights.panels - first});
        const int64_t pitch = count * width;
        if (product) product->multiply(weights.panel(first), count, layout, staged, row, height, sums);
        for (int64_t i = 0; !product && i < count; ++i) {
          multiply_dequantized(weights, first + i, reinterpret_cast<const float*>(shared) + row * depth,
                               height, sums + i * width, pitch, sums + sums_elements);
        }
        epilogue.store(sums, pitch, row, height, first * width, std::min(pitch, columns - first * width));
      }
    };
    const int64_t units = divide_up(rows, block_rows) * weights.panels,
                  bundle = rows == 1 ? kStreamedPanels : 1;
    stream.pool().split(divide_up(units, bundle),
                        divide_up(kGrain, (block_rows + kRowsPerRead) * bundle * width * depth),
                        [&](int64_t begin, int64_t end, int thread) {
                          run(begin * bundle, std::min(end * bundle, units), thread);
                        });
  }

  // Brings the rows to what `product` reads, or without one to float32, with zeros up to whole blocks.
  bool stage(const Argument& a, const Nest<1>& places, const QuantizedLayout& layout,
             const QuantizedProduct* product, const StagedRows& staged, Stream& stream) const {
    const int64_t given = a.shape.back(), depth = layout.block * layout.blocks;
    const bool is_readable = product && !converter_.converts() && a.strides.back() == 1 && given == depth;
    const Scratch scratch = stream.thread_scratch(depth * sizeof(float));
    std::atomic<bool> is_ordinary = true;
    stream.pool().split(
        places.size(), divide_up(kGrainElements, depth), [&](int64_t begin, int64_t end, int thread) {
          Nest<1>::Cursor place(places, begin);
          for (int64_t row = begin; row < end; ++row, place.advance()) {
            const std::byte* from = a.data + place[0] * converter_.from_width();
            if (!is_readable) {
              std::byte* to = product ? scratch.of(thread) : staged.elements + row * depth * sizeof(float);
              converter_(from, {0, a.strides.back()}, to, {0, 1}, 1, given);
              std::fill_n(reinterpret_cast<float*>(to) + given, depth - given, 0.0f);
              from = to;
            }
            if (product && !product->stage(reinterpret_cast<const float*>(from), layout, staged, row))
              is_ordinary = false;
          }
        });
    return is_ordinary;
  }

  void multiply_dequantized(const QuantizedWeights& weights, int64_t panel, const float* a, int64_t rows,
                            float* sums, int64_t pitch, float* piece) const {
    constexpr int64_t kFloat = sizeof(float);
    const int64_t depth = weights.layout.block * weights.layout.blocks;
    const int64_t pieces = divide_up(depth, kPieceElements / weights.width);
    const int64_t step = round_up(divide_up(depth, pieces), kBlockMultiple);
    Product product{.a_pitch = depth * kFloat,
                    .b = piece,
                    .b_pitch = weights.width * kFloat,
                    .panel_vectors = kQuantizedPanelVectors,
                    .c = sums,
                    .c_pitch = pitch * kFloat,
                    .rows = rows,
                    .columns = weights.width};
    for (int64_t first = 0; first < depth; first += step) {
      product.a = a + first;
      product.depth = std::min(step, depth - first);
      product.accumulates = first > 0;
      loops_.dequantize[static_cast<int>(weights.code)](weights.panel(panel), weights.layout, first,
                                                        product.depth, piece);
      float_product_.multiply(product);
    }
  }

  const ir::QuantizedMatMul& how_;
  const QuantizedLoops& loops_;
  const ProductLoop& float_product_;
  BlockConverter converter_;
  CompiledProgram program_;
  std::shared_ptr<const QuantizedWeights> weights_;
};

bool accepts(const ir::Primitive& primitive, const ir::Values& inputs) {
  const auto& how = static_cast<const ir::QuantizedMatMul&>(primitive);
  const ir::Value codes = inputs[1];
  return compute_type(inputs[0].dtype()) == DType::Float32 && code_for(codes.dtype(), how.codes_per_byte) &&
         codes.storage().constant && ir::is_static(codes) && codes.size() > 0 &&
         (how.block % kBlockMultiple == 0 || inputs[2].dim(1).is(1));
}

const KernelRegistration registration(typeid(ir::QuantizedMatMul), make_kernel<QuantizedMatMulKernel>,
                                      accepts);

}  // namespace
}  // namespace sardonyx::cpu
