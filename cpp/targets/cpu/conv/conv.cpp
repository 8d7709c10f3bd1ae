// The Conv kernel: picks an algorithm, and brings the input and the weights to the form that it reads.
#include <cstring>

#include "core/error.h"
#include "targets/cpu/conv/algorithms.h"
#include "targets/cpu/conv/line_winograd.h"
#include "targets/cpu/conv/weights.h"
#include "targets/cpu/conv/window_rows.h"
#include "targets/cpu/conv/winograd.h"
#include "targets/cpu/isa/depthwise.h"
#include "targets/cpu/matmul/paired.h"

namespace sardonyx::cpu {
namespace {

// With so many filters for each channel, the lanes are better spent on one channel's filters.
constexpr int64_t kManyFilters = 8;

enum class Algorithm : uint8_t { Empty, Pointwise, Direct, Winograd, LineWinograd, Depthwise };

// The channels that each filter reads, if the depthwise loops suit the node, and otherwise 0.
int depthwise_group(const ir::Node& node, Isa isa) {
  const ir::Value weights = node.inputs[1];
  const int64_t groups = node.as<ir::Conv>()->groups;
  if (groups == 1) return 0;
  if (weights.dim(-1).is(1)) return weights.dim(0).hint() < kManyFilters * groups ? 1 : 0;
  if (compute_type(weights.dtype()) != DType::Float32) return 0;
  for (int group = 2; group <= loops<DepthwiseLoops>(isa).largest_group; group *= 2) {
    if (weights.dim(-1).is(group) && weights.dim(0).is(groups * group)) return group;
  }
  return 0;
}

// Whether it is likely to be one product, since Winograd's transforms need windows that overlap.
bool is_plain_product(const ir::Node& node) {
  const ir::Dims& shape = node.inputs[1].shape();
  return std::all_of(shape.begin() + 1, shape.end() - 1, [](ir::Dim taps) { return taps.is(1); }) ||
         std::ranges::any_of(node.as<ir::Conv>()->strides, [](int64_t stride) { return stride > 1; });
}

// Zero times a weight is zero unless that is infinite or NaN.
bool are_finite(const Panels& weights, const FactorTypes& types) {
  if (types.arithmetic != Arithmetic::Float32 || !types.packed_loop->multiply || weights.bytes() == 0)
    return false;
  const std::vector<float> zeros(weights.panel_bytes / weights.step_bytes);
  std::vector<float> sums(weights.count * weights.width);
  types.packed_loop->multiply({.a = zeros.data(),
                               .b = weights.data,
                               .b_pitch = weights.step_bytes,
                               .panel_pitch = weights.panel_bytes,
                               .panel_vectors = static_cast<int>(weights.width / types.loop->lanes),
                               .c = sums.data(),
                               .rows = 1,
                               .columns = std::ssize(sums),
                               .depth = std::ssize(zeros)});
  return std::ranges::all_of(sums, [](float sum) { return sum == 0; });
}

class ConvKernel final : public Kernel {
 public:
  ConvKernel(const ir::Node& node, const Machine& machine)
      : conv_(*node.as<ir::Conv>()),
        group_(depthwise_group(node, machine.isa)),
        depthwise_(group_ > 0),
        types_(node.inputs[0], node.inputs[1], /*batch_axes=*/0, machine.isa, /*plain=*/depthwise_),
        input_converter_(node.inputs[0].dtype(), types_.operand, machine.isa),
        weight_converter_(types_.packed, types_.operand, machine.isa),
        epilogue_(node, types_.sum, machine.isa),
        panels_(pack_constant_weights(node.inputs[1], conv_.groups, depthwise_, types_,
                                      !depthwise_ && is_plain_product(node), *machine.pool)),
        skips_padding_(panels_ && !depthwise_ &&
                       std::ranges::any_of(conv_.dilations, [](int64_t step) { return step > 1; }) &&
                       are_finite(*panels_, types_)) {}

  bool holds_input(size_t index) const override { return index == 1 && panels_; }

  std::string describe(const Launch& launch) const override {
    const Geometry geometry(conv_, launch);
    const int64_t pixels = geometry.output_lines() * geometry.last().positions;
    const char* const pairing = is_paired(panels_.get(), pixels) ? ", paired" : "";
    switch (choose(geometry)) {
      case Algorithm::Empty: return "";
      case Algorithm::Pointwise: return cat("pointwise", pairing);
      case Algorithm::Direct: return cat("direct", pairing);
      case Algorithm::Winograd: return cat("Winograd F(", winograd_tile(geometry, types_), ")");
      case Algorithm::LineWinograd:
        return cat("Winograd F(", line_winograd_outputs(geometry, types_), ") along lines");
      case Algorithm::Depthwise: return "depthwise";
    }
    return "";
  }

 private:
  Algorithm choose(const Geometry& geometry) const {
    if (geometry.channels * geometry.outer_taps() * geometry.last().taps == 0) return Algorithm::Empty;
    if (depthwise_) return Algorithm::Depthwise;
    if (winograd_tile(geometry, types_) != 0) return Algorithm::Winograd;
    if (line_winograd_outputs(geometry, types_) != 0) return Algorithm::LineWinograd;
    bool pointwise = geometry.groups == 1;
    for (int i = 0; i < geometry.rank; ++i) {
      const SlidingAxis& axis = geometry.axes[i];
      pointwise &= axis.taps == 1 && axis.stride == 1 && axis.pad == 0 && axis.positions <= axis.extent;
    }
    return pointwise ? Algorithm::Pointwise : Algorithm::Direct;
  }

  std::optional<Staging> staging_for(const Geometry& geometry, Algorithm algorithm) const {
    if (algorithm == Algorithm::Empty || algorithm == Algorithm::Pointwise) return {};
    const SlidingAxis& axis = geometry.last();
    Staging staging;
    staging.pads_lines = algorithm == Algorithm::Direct && geometry.groups == 1 &&
                         geometry.channels < kFewChannels && axis.taps > 1 && axis.dilation == 1 &&
                         axis.stride <= axis.taps;
    staging.repeats = group_ == 1 ? geometry.filters : 1;
    staging.group_pitch = round_up(geometry.channels * staging.repeats, types_.per_step);
    const bool readable = !input_converter_.converts() && types_.per_step == 1 && geometry.channel_pitch == 1;
    if (readable && !staging.pads_lines && staging.repeats == 1) return {};
    return staging;
  }

  void execute(const Launch& launch, Stream& stream) const override {
    Geometry geometry(conv_, launch);
    const Algorithm algorithm = choose(geometry);
    const std::optional<Staging> staging = staging_for(geometry, algorithm);
    const bool whole_windows = staging && staging->pads_lines;
    const WeightLayout layout(launch.inputs[1], conv_.groups, depthwise_, types_);
    Panels packed_now(layout, types_, layout.panel_width);
    const Panels& panels = panels_ ? *panels_ : packed_now;

    const int element_bytes = input_converter_.to_width();
    const size_t staged_bytes = staging ? staging->bytes(geometry, element_bytes) : 0;
    const size_t packed_bytes = panels_ ? 0 : round_up(static_cast<int64_t>(packed_now.bytes()), kAlignment);
    const int tile = algorithm == Algorithm::Winograd ? winograd_tile(geometry, types_) : 0;
    const int line_tile = algorithm == Algorithm::LineWinograd ? line_winograd_outputs(geometry, types_) : 0;
    size_t winograd_bytes = line_tile ? line_winograd_shared_bytes(geometry, line_tile, panels) : 0;
    if (tile) winograd_bytes = winograd_shared_bytes(geometry, tile, panels, stream.pool().threads());
    const int64_t zero_runs = whole_windows ? geometry.last().taps : geometry.groups;
    const size_t zero_bytes = algorithm == Algorithm::Direct || tile || line_tile
                                  ? zero_runs * types_.steps(geometry.channels) * types_.width
                                  : 0;
    std::byte* const scratch =
        stream.shared_scratch(staged_bytes + packed_bytes + winograd_bytes + zero_bytes);
    if (staging) staging->apply(geometry, input_converter_, scratch, stream.pool());
    if (!panels_) {
      packed_now.data = scratch + staged_bytes;
      pack(launch.inputs[1].data, launch.inputs[1].dtype, layout, types_, packed_now, stream.pool());
    }
    std::byte* const zeros = scratch + staged_bytes + packed_bytes + winograd_bytes;
    std::memset(zeros, 0, zero_bytes);

    const RightFactor weights{.panels = &panels, .converter = &weight_converter_};
    const Output output(epilogue_, launch);
    switch (algorithm) {
      case Algorithm::Empty: return store_zeros(geometry, output, stream);
      case Algorithm::Pointwise: return convolve_pointwise(geometry, weights, output, stream);
      case Algorithm::LineWinograd:
        if (convolve_line_winograd(geometry, line_tile, zeros, types_, panels, output, zeros - winograd_bytes,
                                   stream))
          return;
        [[fallthrough]];
      case Algorithm::Direct:
        return convolve_direct(geometry, whole_windows, zeros, skips_padding_, types_, weights, output,
                               stream);
      case Algorithm::Winograd:
        return convolve_winograd(geometry, tile, zeros, types_, panels, output, zeros - winograd_bytes,
                                 stream);
      case Algorithm::Depthwise: return convolve_depthwise(geometry, types_, panels, group_, output, stream);
    }
  }

  void convolve_pointwise(const Geometry& geometry, const RightFactor& weights, const Output& output,
                          Stream& stream) const {
    const Nest<1> one_batch;
    Nest<1> pixels;
    pixels.push({geometry.images, {geometry.image_pitch}});
    for (int i = 0; i < geometry.rank; ++i)
      pixels.push({geometry.axes[i].positions, {geometry.axes[i].pitch}});
    multiply({.rows = pixels.size(), .columns = geometry.filters, .depth = geometry.channels}, types_,
             StridedRows(geometry.data, one_batch, pixels, geometry.channels, geometry.channel_pitch, types_,
                         input_converter_),
             weights, output, stream);
  }

  // A product of no depth, which still runs the epilogue.
  void store_zeros(const Geometry& geometry, const Output& output, Stream& stream) const {
    const Nest<1> none;
    multiply({.rows = geometry.output_lines() * geometry.last().positions,
              .columns = geometry.groups * geometry.filters},
             types_, StridedRows(nullptr, none, none, 0, 0, types_, input_converter_),
             {.converter = &weight_converter_}, output, stream);
  }

  const ir::Conv& conv_;
  int group_;
  bool depthwise_;
  FactorTypes types_;
  BlockConverter input_converter_;
  BlockConverter weight_converter_;
  SplitEpilogue epilogue_;
  std::shared_ptr<const Panels> panels_;
  bool skips_padding_;  // of which a dilated kernel may see more than of the image
};

const KernelRegistration registration(typeid(ir::Conv), make_kernel<ConvKernel>);

}  // namespace
}  // namespace sardonyx::cpu
