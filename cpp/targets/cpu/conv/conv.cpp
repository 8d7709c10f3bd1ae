// The Conv kernel: picks an algorithm, and brings the input and the weights to the form that it reads.
#include <cstring>

#include "core/error.h"
#include "targets/cpu/conv/algorithms.h"
#include "targets/cpu/conv/line_winograd.h"
#include "targets/cpu/conv/weights.h"
#include "targets/cpu/conv/window_rows.h"
#include "targets/cpu/conv/winograd.h"
#include "targets/cpu/isa/depthwise.h"

namespace sardonyx::cpu {
namespace {

// With so many filters for each channel, the lanes are better spent on one channel's filters.
constexpr int64_t kManyFilters = 8;

enum class Algorithm : uint8_t { Empty, Pointwise, Direct, Winograd, LineWinograd, Depthwise };

struct Choice {
  Algorithm algorithm;
  int tile = 0;  // Winograd's outputs along an axis
  TileCheck check{};
};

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
        panels_(pack_constant_weights(node.inputs[1], conv_.groups, depthwise_, types_, *machine.pool)),
        skips_padding_(panels_ && !depthwise_ &&
                       std::ranges::any_of(conv_.dilations, [](int64_t step) { return step > 1; }) &&
                       are_finite(*panels_, types_)) {
    if (conv_.allows_transforms) guard_transforms(node.inputs[1], *machine.pool);
  }

  bool holds_input(size_t index) const override { return index == 1 && panels_; }

  std::string describe(const Launch& launch) const override {
    const Choice choice = choose(Geometry(conv_, launch));
    switch (choice.algorithm) {
      case Algorithm::Empty: return "";
      case Algorithm::Pointwise: return "pointwise";
      case Algorithm::Direct: return "direct";
      case Algorithm::Winograd: return cat("Winograd F(", choice.tile, ")");
      case Algorithm::LineWinograd: return cat("Winograd F(", choice.tile, ") along lines");
      case Algorithm::Depthwise: return "depthwise";
    }
    return "";
  }

 private:
  // Weights that change from run to run would take as long to examine as the transforms save.
  void guard_transforms(ir::Value weights, ThreadPool& pool) {
    if (!panels_ || panels_->bytes() == 0 || conv_.groups != 1) return;
    if (types_.arithmetic != Arithmetic::Float32 || !types_.packed_loop->multiply) return;
    const Shape shape = ir::hints(weights.shape());
    size_t axis = shape.size() - 2;
    while (axis > 1 && shape[axis] == 1) --axis;
    const int64_t taps = shape[axis], stride = conv_.strides[axis - 1], channels = shape.back();
    if (taps <= 2 * stride) return;
    guard_ = weights.storage().constant->derived<WinogradGuard>(
        cat("Winograd's guard for ", name_of(types_.isa), weights, weights.strides(), weights.offset()),
        [&] { return std::make_shared<WinogradGuard>(*panels_, types_, pool); });
    const int64_t lines = element_count(shape) / (shape[0] * taps * channels);
    if (lines == 3 && taps == 3) square_check_ = winograd_check(*guard_, channels);
    line_checks_ = line_winograd_checks(*guard_, lines, taps, stride, channels);
  }

  Choice choose(const Geometry& geometry) const {
    if (geometry.channels * geometry.outer_taps() * geometry.last().taps == 0) return {Algorithm::Empty};
    if (depthwise_) return {Algorithm::Depthwise};
    if (const int tile = square_check_ ? winograd_tile(geometry, types_) : 0)
      return {Algorithm::Winograd, tile, *square_check_};
    const int outputs = guard_ ? line_winograd_outputs(geometry, types_, line_checks_) : 0;
    if (const std::optional<TileCheck>& check = line_checks_[outputs])
      return {Algorithm::LineWinograd, outputs, *check};
    bool pointwise = geometry.groups == 1;
    for (int i = 0; i < geometry.rank; ++i) {
      const SlidingAxis& axis = geometry.axes[i];
      pointwise &= axis.taps == 1 && axis.stride == 1 && axis.pad == 0 && axis.positions <= axis.extent;
    }
    return {pointwise ? Algorithm::Pointwise : Algorithm::Direct};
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
    const auto [algorithm, tile, check] = choose(geometry);
    const std::optional<Staging> staging = staging_for(geometry, algorithm);
    const bool whole_windows = staging && staging->pads_lines;
    const WeightLayout layout(launch.inputs[1], conv_.groups, depthwise_, types_);
    Panels packed_now(layout, types_, layout.panel_width);
    const Panels& panels = panels_ ? *panels_ : packed_now;

    const int element_bytes = input_converter_.to_width();
    const size_t staged_bytes = staging ? staging->bytes(geometry, element_bytes) : 0;
    const size_t packed_bytes = panels_ ? 0 : round_up(static_cast<int64_t>(packed_now.bytes()), kAlignment);
    size_t winograd_bytes = 0;
    if (algorithm == Algorithm::LineWinograd)
      winograd_bytes = line_winograd_shared_bytes(geometry, tile, panels);
    if (algorithm == Algorithm::Winograd)
      winograd_bytes = winograd_shared_bytes(geometry, tile, panels, stream.pool().threads());
    const int64_t zero_runs = whole_windows ? geometry.last().taps : geometry.groups;
    const size_t zero_bytes = algorithm == Algorithm::Direct || tile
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
      case Algorithm::Direct:
        return convolve_direct(geometry, whole_windows, zeros, skips_padding_, types_, weights, output,
                               stream);
      case Algorithm::Winograd:
      case Algorithm::LineWinograd: {
        const auto convolve = algorithm == Algorithm::Winograd ? convolve_winograd : convolve_line_winograd;
        const std::vector<PixelRun> failed =
            convolve(geometry, tile, check, zeros, types_, panels, output, zeros - winograd_bytes, stream);
        return convolve_runs(geometry, failed, zeros, types_, panels, output, stream);
      }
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
  std::shared_ptr<const WinogradGuard> guard_;
  std::optional<TileCheck> square_check_;
  LineChecks line_checks_;
};

void allow_transforms(ir::Graph& graph, const Machine&) {
  graph.sweep([&](const ir::Node& node) {
    if (!node.as<ir::Conv>()) return;
    auto conv = std::make_shared<ir::Conv>(*node.as<ir::Conv>());
    conv->allows_transforms = true;
    ir::Node changed = node;
    changed.primitive = std::move(conv);
    graph.update(node, std::move(changed));
  });
}

const RewriteRegistration rewrite_registration(100, allow_transforms);
const KernelRegistration registration(typeid(ir::Conv), make_kernel<ConvKernel>);

}  // namespace
}  // namespace sardonyx::cpu
