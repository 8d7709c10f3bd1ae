// QuantizedMatMul: a few rows stream the codes once. For more, the weights are dequantized into scratch
// memory, and multiplied as any others are.
#include <numeric>

#include "ir/fused/quantized_matmul.h"
#include "targets/cuda/primitives/constants.h"
#include "targets/cuda/primitives/product.h"

namespace sardonyx::cuda {
namespace {

// Beyond this, decoding the codes again for every four rows costs more than storing the weights.
constexpr int64_t kMostStreamedRows = 16;
constexpr int kMostCodesPerRun = 32;
constexpr int kWordBits = 32;

// Of a code on the device, where those of a narrow dtype are packed too.
int bits_per_code(const ir::QuantizedMatMul& how, DType dtype) {
  const int bits = how.codes_per_byte > 1 ? 8 / how.codes_per_byte : info(dtype).bits;
  return bits == 2 || bits == 4 ? bits : 8;
}

// Each word of codes has one scale.
bool has_whole_words(const ir::Primitive& primitive, const ir::Values& inputs) {
  const auto& how = static_cast<const ir::QuantizedMatMul&>(primitive);
  const ir::Value a = inputs[0], codes = inputs[1];
  const int per_word = kWordBits / bits_per_code(how, codes.dtype());
  return how.levels.empty() && compute_type(a.dtype()) == DType::Float32 && ConstantView::of(codes, 2) &&
         codes.size() > 0 && a.dim(-1).pin() > 0 && a.dim(-1).hint() % per_word == 0 &&
         how.block % per_word == 0;
}

Tensor packed_codes(const Tensor& codes, int bits) {
  const int per_byte = 8 / bits;
  Tensor packed = Tensor::empty(DType::UInt8, {codes.shape[0], codes.shape[1] / per_byte});
  std::byte* next = packed.data;
  for (int64_t row = 0; row < codes.shape[0]; ++row) {
    for (int64_t first = 0; first < codes.shape[1]; first += per_byte, ++next) {
      *next = std::byte{0};
      for (int i = 0; i < per_byte; ++i) {
        const std::byte code = codes.data[row * codes.strides[0] + (first + i) * codes.strides[1]];
        *next |= (code & static_cast<std::byte>((1 << bits) - 1)) << i * bits;
      }
    }
  }
  return packed;
}

class QuantizedMatMulKernel final : public Kernel {
 public:
  // The weights are rounded to 16 bits only where the model's own are of that dtype.
  explicit QuantizedMatMulKernel(const ir::Node& node)
      : node_(node),
        how_(*node.as<ir::QuantizedMatMul>()),
        bits_(bits_per_code(how_, node.inputs[1].dtype())),
        weight_dtype_(node.inputs[0].dtype() == node.inputs[2].dtype() && size_of(node.inputs[0].dtype()) == 2
                          ? node.inputs[0].dtype()
                          : DType::Float32),
        product_(node, node.inputs[0].dtype(), weight_dtype_) {}

  void upload(Stream& stream) override {
    ConstantView view = ConstantView::of(node_.inputs[1], 2).value();
    view.shape[1] = node_.inputs[0].dim(-1).hint() / how_.codes_per_byte;
    codes_ =
        bits_ == 8 || how_.codes_per_byte > 1
            ? view.upload(stream)
            : view.upload(stream, "packed", [&](const Tensor& codes) { return packed_codes(codes, bits_); });
    product_.upload(stream);
  }
  bool holds_input(size_t index) const override { return index == 1; }

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument& given = launch.inputs[0];
    const int64_t columns = launch.inputs[1].shape[0], depth = given.shape.back();
    if (element_count(given.shape) / depth <= kMostStreamedRows) {
      const int widest = std::min(kMostCodesPerRun, kWidestAccess * 8 / bits_);
      const auto lanes = static_cast<int>(std::gcd(std::gcd<int64_t>(widest, depth), how_.block));
      return enqueue_vectors(dispatch, given, weights_part(launch, dispatch, lanes), columns, lanes,
                             product_.epilogue(), launch);
    }
    const int lanes = kWordBits / bits_;
    Argument weights = dispatch.scratch(weight_dtype_, {columns, depth});
    Part kernel("Dequantize");
    kernel.field(weights_part(launch, dispatch, lanes))
        .argument(weight_dtype_)
        .argument(dispatch.index_type());
    dispatch.launch_threads("vectors.cu", kernel.pointer(weights.data).word(columns * depth).extent(depth),
                            columns * depth / lanes);

    weights.shape = given.shape;
    weights.shape.end()[-2] = depth;
    weights.shape.back() = columns;
    weights.strides.assign(given.shape.size() - 2, 0);
    weights.strides.insert(weights.strides.end(), {1, depth});
    product_.enqueue(launch, dispatch, given, weights, settings.allows_tf32 || how_.may_round_input);
  }

 private:
  Part weights_part(const Launch& launch, Dispatch& dispatch, int lanes) const {
    const int64_t row_bytes = launch.inputs[0].shape.back() * bits_ / 8;
    const Argument codes =
        held_argument(dispatch, *codes_, DType::UInt8, {launch.inputs[1].shape[0], row_bytes});
    Part part("CodedWeights");
    part.argument(launch.inputs[1].dtype).argument(bits_).argument(lanes).pointer(codes.data).word(row_bytes);
    for (const Argument& table : std::span(launch.inputs).subspan(2))
      part.argument(table.dtype).pointer(table.data).words({table.strides[0], table.strides[1]});
    return part.extent(how_.block);
  }

  const ir::Node& node_;
  const ir::QuantizedMatMul& how_;
  int bits_;
  DType weight_dtype_;
  Product product_;
  std::shared_ptr<Buffer> codes_;
};

const Registration quantized_kernel(typeid(ir::QuantizedMatMul), make_kernel<QuantizedMatMulKernel>,
                                    has_whole_words);

}  // namespace
}  // namespace sardonyx::cuda
