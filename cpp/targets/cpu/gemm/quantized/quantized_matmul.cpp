// The QuantizedMatMul kernel. Few rows meet the codes in registers; for many, each block of a panel is
// dequantized into the cache for the float microkernel.
#include <atomic>

#include "core/error.h"
#include "ir/layout.h"
#include "targets/cpu/gemm/gemm.h"
#include "targets/cpu/gemm/quantized/weights.h"

namespace sardonyx::cpu {
namespace {

// Up to here, decoding again for each tile of rows costs less than writing the panel out.
int64_t most_rows_in_registers(Code code) { return is_integer_code(code) ? 16 : 4; }

constexpr int64_t kGrainStaged = 8 << 10;

class DequantizedPanels final : public PanelSource {
 public:
  DequantizedPanels(const QuantizedWeights& weights, const GemmTypes& types)
      : weights_(weights), types_(types) {
    access = Access::Copied;
    width = weights.width;
  }

  void multiply(GemmCall& call, const Place& place, std::byte* buffer) const override {
    loops<QuantizedLoops>(types_.isa)
        .dequantize[static_cast<int>(weights_.code)](weights_.panel(place.column / width), weights_.layout,
                                                     place.step, round_up(call.depth, kBlockMultiple),
                                                     reinterpret_cast<float*>(buffer));
    call.b = buffer;
    call.b_pitch = width * types_.width;
    call.panel_vectors = kQuantizedPanelVectors;
    types_.loop->multiply(call);
  }

 private:
  const QuantizedWeights& weights_;
  const GemmTypes& types_;
};

const QuantizedProduct& int8_product(const Machine& machine) {
  const auto& table = loops<QuantizedLoops>(machine.isa);
  if (machine.features & kSignedByteDots) return table.nibbles_by_signed_byte_dots;
  return machine.features & kByteDots ? table.nibbles_by_byte_dots : table.nibbles_by_int8;
}

// Both factors of a product that decodes in registers. A is staged beforehand.
class DecodedFactors final : public RowSource, public PanelSource {
 public:
  DecodedFactors(const QuantizedWeights& weights, const QuantizedProduct& product, int64_t element_bytes)
      : pitch(weights.layout.blocks * (weights.layout.block * element_bytes + int64_t{sizeof(BlockSummary)})),
        weights_(weights),
        product_(product) {
    access = Access::Decoded;
    width = weights.width;
  }

  int64_t scratch_per_row() const override { return 0; }
  void fetch(int64_t, int64_t first, int64_t, std::byte*, GemmCall& call) const override {
    call.a = rows + first * pitch;
    call.a_pitch = pitch;
  }
  void multiply(GemmCall& call, const Place& place, std::byte*) const override {
    product_.multiply(weights_.panel(place.column / width), divide_up(call.columns, width), weights_.layout,
                      static_cast<const std::byte*>(call.a), pitch, call.rows, static_cast<float*>(call.c));
  }
  bool stage(const std::byte* from, int64_t row) const {
    return product_.stage(reinterpret_cast<const float*>(from), weights_.layout, rows + row * pitch);
  }

  std::byte* rows = nullptr;
  const int64_t pitch;

 private:
  const QuantizedWeights& weights_;
  const QuantizedProduct& product_;
};

class QuantizedMatMulKernel final : public Kernel {
 public:
  QuantizedMatMulKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        how_(*node.as<ir::QuantizedMatMul>()),
        types_(GemmTypes::plain(DType::Float32, machine)),
        converter_(node.inputs[0].dtype(), DType::Float32, machine.isa),
        epilogue_(node, DType::Float32, machine.isa),
        weights_(pack_constant_codes(node, machine)) {}

  bool holds_input(size_t index) const override { return index > 0 && weights_; }
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override {
    return std::make_unique<QuantizedCommand>(*this, launch);
  }

 private:
  class QuantizedCommand final : public Command {
   public:
    QuantizedCommand(const QuantizedMatMulKernel& kernel, const Launch& launch)
        : kernel_(kernel),
          inputs_(launch.inputs),
          weights_(kernel.weights_ ? *kernel.weights_
                                   : QuantizedWeights(kernel.how_, inputs_[1], inputs_[2], {},
                                                      /*has_narrow_scales=*/false, kernel.machine_.isa)),
          places_(nest_of(inputs_[0].shape, inputs_[0].strides, 0, inputs_[0].shape.size() - 1)),
          shape_{.rows = places_.size(),
                 .columns = launch.outputs[0].shape.back(),
                 .depth = inputs_[0].shape.back()},
          rows_({}, places_, shape_.depth, inputs_[0].strides.back(), kernel.types_, kernel.converter_),
          panels_(weights_, kernel.types_),
          epilogue_(kernel.epilogue_, launch),
          late_epilogue_(kernel.epilogue_, launch, /*in_registers=*/false),
          by_panels_(shape_, kernel.types_, rows_, panels_, epilogue_, kernel.machine_, layout_),
          rounds_input_(kernel.how_.may_round_input && weights_.code == Code::Nibble &&
                        (weights_.layout.block == 16 || weights_.layout.block % 32 == 0)) {
      if (!kernel.weights_) packed_ = layout_.add(weights_.bytes());
      if (!rounds_input_ && shape_.rows > most_rows_in_registers(weights_.code)) return;
      const auto& table = loops<QuantizedLoops>(kernel.machine_.isa);
      decoded_.emplace(
          weights_,
          rounds_input_ ? int8_product(kernel.machine_) : table.by_code[static_cast<int>(weights_.code)],
          rounds_input_ ? 1 : sizeof(float));
      const int64_t depth = weights_.layout.block * weights_.layout.blocks;
      staged_ = layout_.add(shape_.rows * decoded_->pitch);
      row_ = layout_.add<float>(depth, std::min<int64_t>(shape_.rows, kernel.machine_.threads()));
      in_registers_.emplace(shape_, kernel.types_, *decoded_, *decoded_, late_epilogue_, kernel.machine_,
                            layout_);
    }

    std::string describe() const override {
      return cat(bits_of(weights_.code), "-bit weights, ",
                 weights_.layout.has_narrow_scales ? "bfloat16 scales, " : "",
                 kernel_.weights_ ? "" : "packed in each run, ",
                 !decoded_ || !weights_.has_ordinary_scales ? "dequantized by panels"
                 : rounds_input_                            ? "int8 rows"
                                                            : "decoded in registers");
    }

   private:
    void execute(const ScratchMemory& scratch) override {
      if (!kernel_.weights_) {
        weights_.data = packed_.in(scratch);
        weights_.pack(kernel_.how_, inputs_[1], inputs_[2], inputs_[3], kernel_.machine_);
      }
      late_epilogue_.take_addresses();
      if (decoded_ && in_registers_ && weights_.has_ordinary_scales && stage(*decoded_, scratch))
        return in_registers_->run(scratch);
      rows_.data = inputs_[0].data;
      epilogue_.take_addresses();
      by_panels_.run(scratch);
    }

    // With zeros up to whole blocks. False if a row has a number that is too large for that product.
    bool stage(DecodedFactors& factors, const ScratchMemory& scratch) const {
      const Argument& a = inputs_[0];
      const BlockConverter& converter = kernel_.converter_;
      const int64_t depth = weights_.layout.block * weights_.layout.blocks;
      factors.rows = staged_.in(scratch);
      const bool is_readable = !converter.converts() && a.strides.back() == 1 && shape_.depth == depth;
      std::atomic<bool> is_ordinary = true;
      kernel_.machine_.pool->split(shape_.rows, divide_up(kGrainStaged, depth),
                                   [&](int64_t begin, int64_t end, int thread) {
                                     Nest<1>::Cursor place(places_, begin);
                                     for (int64_t row = begin; row < end; ++row, place.advance()) {
                                       const std::byte* from = a.data + place[0] * converter.from_width();
                                       if (!is_readable) {
                                         float* const to = row_.in(scratch, thread);
                                         converter(from, {0, a.strides.back()},
                                                   reinterpret_cast<std::byte*>(to), {0, 1}, 1, shape_.depth);
                                         std::fill(to + shape_.depth, to + depth, 0.0f);
                                         from = reinterpret_cast<const std::byte*>(to);
                                       }
                                       if (!factors.stage(from, row)) is_ordinary = false;
                                     }
                                   });
      return is_ordinary;
    }

    const QuantizedMatMulKernel& kernel_;
    const std::vector<Argument>& inputs_;
    QuantizedWeights weights_;
    Nest<1> places_;
    GemmShape shape_;
    StridedRows rows_;
    DequantizedPanels panels_;
    Epilogue epilogue_, late_epilogue_;
    Gemm by_panels_;
    bool rounds_input_;
    std::optional<DecodedFactors> decoded_;
    std::optional<Gemm> in_registers_;
    Scratch<> packed_, staged_;
    Scratch<float> row_;
  };

  const ir::QuantizedMatMul& how_;
  GemmTypes types_;
  BlockConverter converter_;
  CompiledEpilogue epilogue_;
  std::shared_ptr<const QuantizedWeights> weights_;
};

bool accepts_codes(const ir::Primitive& primitive, const ir::Values& inputs) {
  const auto& how = static_cast<const ir::QuantizedMatMul&>(primitive);
  const ir::Value codes = inputs[1];
  return compute_type(inputs[0].dtype()) == DType::Float32 && code_for(how, codes.dtype()) &&
         codes.storage().constant && ir::is_static(codes) && codes.size() > 0 &&
         (how.block % kBlockMultiple == 0 || inputs[2].dim(1).is(1));
}

const KernelRegistration quantized_kernel(typeid(ir::QuantizedMatMul), make_kernel<QuantizedMatMulKernel>,
                                          accepts_codes);

}  // namespace
}  // namespace sardonyx::cpu
