// The Conv kernel: picks an algorithm, and brings the input and the weights to the form that it reads.
#include "core/error.h"
#include "targets/cpu/conv/depthwise.h"
#include "targets/cpu/conv/weights.h"
#include "targets/cpu/conv/window_rows.h"
#include "targets/cpu/conv/winograd.h"
#include "targets/cpu/conv/winograd_guard.h"

namespace sardonyx::cpu {
namespace {

// With so many filters for each channel, the lanes are better spent on one channel's filters.
constexpr int64_t kManyFilters = 8;
// With fewer channels or filters transforms save less than narrow factors do, and with fewer pixels the
// weights' transform costs too much.
constexpr int64_t kFewestWideChannels = 32, kFewestIntegerPixels = 25, kFewestUnroundedPixels = 400;
// The zero point after a ReLU, a SiLU or a HardSwish.
constexpr int kLargestSmallCode = 48;
// Shorter runs of codes take longer to search for large ones than that saves, and an image's are not small.
constexpr int64_t kFewestScannedChannels = 32;
// Up to here, sums of products of codes are exact in float32, where a multiply-add is quickest.
constexpr int64_t kMostFloatTaps = (1 << 24) / (255 * 255);

// A byte, or an int16 difference of two, which is all that lowerings make: so at most 255 in size.
bool is_code(ir::Value x) {
  return is_integer(x.dtype()) && (size_of(x.dtype()) == 1 || x.dtype() == DType::Int16);
}

bool is_exact_in_float32(const ir::Node& node) {
  const ir::Dim taps = ir::product(std::span(node.inputs[1].shape()).subspan(1));
  return std::ranges::all_of(node.inputs, is_code) && taps.is_static() && taps.hint() <= kMostFloatTaps;
}

// The channels that each filter reads, if the depthwise loops suit the node, and otherwise 0.
int depthwise_group(const ir::Node& node, Isa isa) {
  const ir::Value weights = node.inputs[1];
  const ir::Conv& conv = *node.as<ir::Conv>();
  const int64_t groups = conv.groups;
  // A lone channel gains only where its pixels can be folded.
  if (groups == 1 && (weights.dim(0).hint() >= kManyFilters / 2 || conv.strides.back() > 1)) return 0;
  if (weights.dim(-1).is(1)) return weights.dim(0).hint() < kManyFilters * groups ? 1 : 0;
  if (groups == 1) return 0;
  const int of_floats = loops<DepthwiseLoops>(isa).largest_group;
  // Codes must be converted for each member, so their largest groups are quicker in an integer product.
  const int largest = compute_type(weights.dtype()) == DType::Float32 ? of_floats
                      : is_exact_in_float32(node)                     ? of_floats / 2
                                                                      : 0;
  for (int group = 2; group <= largest; group *= 2) {
    if (weights.dim(-1).is(group) && weights.dim(0).is(groups * group)) return group;
  }
  return 0;
}

// Whether Geometry is likely to have two axes, also by taking a video's frames as images.
bool is_planar(const ir::Node& node) {
  const Shape x = ir::hints(node.inputs[0].shape()), pitches = ir::hints(node.inputs[0].strides());
  return x.size() == 4 ||
         (x.size() == 5 && node.inputs[1].dim(1).is(1) && node.outputs[0].dim(1).hint() == x[1] &&
          (x[0] == 1 || pitches[0] == x[1] * pitches[1]));
}

// Whether it is 3x3 at stride 1, with so many channels that transforms can beat a narrower product.
bool is_wide_square(const ir::Node& node) {
  const ir::Conv& conv = *node.as<ir::Conv>();
  const Shape ones(conv.strides.size(), 1), weights = ir::hints(node.inputs[1].shape());
  return conv.allows_transforms && conv.groups == 1 && is_planar(node) && conv.strides == ones &&
         conv.dilations == ones && static_view(node.inputs[1]) && weights.end()[-3] == 3 &&
         weights.end()[-2] == 3 && std::min(weights[0], weights.back()) >= kFewestWideChannels;
}

// Rounding to bfloat16 halves the multiplications at best, and F(4) does better than that.
bool suits_float_winograd(const ir::Node& node) {
  const ir::Value result = node.outputs[0];
  return node.inputs[0].dtype() == DType::Float32 && result.rank() == 4 && is_wide_square(node) &&
         result.dim(1).typical() * result.dim(2).typical() >= kFewestUnroundedPixels;
}

bool suits_integer_winograd(const ir::Node& node, const Machine& machine) {
  if (!std::ranges::all_of(node.inputs, is_code) || !is_wide_square(node)) return false;
  // Where bytes are multiplied as they are, that is quicker than fewer products of int16.
  if (GemmTypes(node.inputs[0].dtype(), node.inputs[1].dtype(), machine).operand != DType::Int16)
    return false;
  const Shape result = ir::hints(node.outputs[0].shape());
  return result.end()[-3] * result.end()[-2] >= kFewestIntegerPixels;
}

GemmTypes types_for(const ir::Node& node, bool is_depthwise, const Machine& machine) {
  const ir::Value x = node.inputs[0], weights = node.inputs[1];
  if (is_depthwise) {
    if (!is_exact_in_float32(node)) return GemmTypes::plain(x.dtype(), machine);
    GemmTypes types = GemmTypes::plain(DType::Float32, machine);
    types.operand = x.dtype() == DType::UInt8 ? DType::UInt8 : DType::Int16;
    types.sum = DType::Int32;
    return types;
  }
  if (!static_view(weights) || suits_integer_winograd(node, machine) || suits_float_winograd(node))
    return {x.dtype(), weights.dtype(), machine};
  // Codes gather near their zero point.
  const bool has_small_codes =
      node.as<ir::Conv>()->padding <= kLargestSmallCode && weights.dim(-1).hint() >= kFewestScannedChannels;
  return {x.dtype(), weights.dtype(), machine, weights.storage().constant.get(), has_small_codes};
}

// Whether a line of the window can be read as one run, once the image's lines are padded.
bool has_runs(int64_t groups, int64_t channels, const SlidingAxis& axis) {
  return groups == 1 && channels < ir::Conv::kFewChannels && axis.taps > 1 && axis.dilation == 1 &&
         axis.stride <= axis.taps;
}

// Whether such a run can be one tap of the weights, so that only its end is padded to a whole step. Integers
// alone can ignore what that step reads beyond it.
bool can_join_taps(const ir::Node& node, const GemmTypes& types) {
  const std::optional<Argument> view = static_view(node.inputs[1]);
  if (!view || !is_integer(types.sum) || view->shape.back() % types.kr == 0) return false;
  const ir::Conv& conv = *node.as<ir::Conv>();
  const int64_t channels = view->shape.back();
  const SlidingAxis last{
      .taps = view->shape.end()[-2], .stride = conv.strides.back(), .dilation = conv.dilations.back()};
  return has_runs(conv.groups, channels, last) && view->strides.end()[-2] == channels * view->strides.back();
}

class ConvKernel final : public Kernel {
 public:
  ConvKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        conv_(*node.as<ir::Conv>()),
        group_(depthwise_group(node, machine.isa)),
        types_(types_for(node, group_ > 0, machine)),
        joins_taps_(can_join_taps(node, types_)),
        converter_(node.inputs[0].dtype(), types_.operand, machine.isa),
        epilogue_(node, types_.sum, machine.isa) {
    const ir::Value weights = node.inputs[1];
    panels_ = pack_constant_weights(weights, conv_.groups, group_ > 0, types_, *machine.pool, joins_taps_);
    // Weights that change from run to run would take as long to examine as the transforms save.
    if (!panels_) return;
    if (panels_->has_columns()) return;  // dot products neither skip taps nor have transforms
    const bool is_dilated = std::ranges::any_of(conv_.dilations, [](int64_t step) { return step > 1; });
    skips_padding_ = (group_ > 0 || is_dilated) &&
                     (is_integer(types_.sum) ? conv_.padding == 0 : are_finite(*panels_, types_));
    if (suits_integer_winograd(node, machine))
      add_integer_forms(forms_, types_, *panels_, weights.dim(-1).hint());
    if (conv_.allows_transforms && conv_.groups == 1 && group_ == 0 && types_.operand == DType::Float32 &&
        panels_->bytes() > 0)
      add_float_forms(weights);
  }

  bool holds_input(size_t index) const override { return index == 1 && panels_; }
  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override;

 private:
  class ConvCommand;

  void add_float_forms(ir::Value weights) {
    const Shape shape = ir::hints(weights.shape());
    size_t axis = shape.size() - 2;
    while (axis > 1 && shape[axis] == 1) --axis;
    const int64_t taps = shape[axis], stride = conv_.strides[axis - 1], channels = shape.back();
    if (taps <= 2 * stride) return;
    const std::string name = cat("Winograd's guard ", name_of(types_.isa), panels_->width, weights,
                                 weights.strides(), weights.offset());
    guard_ = weights.storage().constant->derived<WinogradGuard>(
        name, [&] { return std::make_shared<WinogradGuard>(*panels_, types_, *machine_.pool); });
    const int64_t lines = element_count(shape) / (shape[0] * taps * channels);
    if (lines == 3 && taps == 3) add_square_forms(forms_, types_, *panels_, channels, *guard_);
    add_line_forms(forms_, types_, *panels_, lines, taps, stride, channels, *guard_);
  }

  const ir::Conv& conv_;
  int group_;  // for the depthwise loops; 0 if they do not suit it
  GemmTypes types_;
  bool joins_taps_;
  BlockConverter converter_;
  CompiledEpilogue epilogue_;
  std::shared_ptr<const Panels> panels_;
  bool skips_padding_ = false;  // of which a wide kernel may see more than of the image
  std::shared_ptr<const WinogradGuard> guard_;
  WinogradForms forms_;
};

class ConvKernel::ConvCommand final : public Command {
 public:
  enum class Algorithm : uint8_t { Empty, Pointwise, Direct, Depthwise };

  // With a form, the algorithm is for the pixels that fail its check.
  ConvCommand(const ConvKernel& kernel, const Launch& launch, const Geometry& source, Algorithm algorithm,
              const WinogradForm* form, int64_t fold, const std::optional<Staging>& staging)
      : kernel_(kernel),
        launch_(launch),
        algorithm_(algorithm),
        form_(form),
        image_(source, staging, kernel.converter_, layout_),
        epilogue_(kernel.epilogue_, launch, /*in_registers=*/fold == 1) {
    const GemmTypes& types = kernel.types_;
    if (!kernel.panels_) {
      const WeightLayout& weights = unpacked_.emplace(launch.inputs[1], source.groups, kernel.group_ > 0,
                                                      types, kernel.machine_.threads());
      packed_ = layout_.add(packed_now_.emplace(weights, types, weights.panel_width).bytes());
    }
    const Panels& panels = packed_now_ ? *packed_now_ : *kernel.panels_;
    // With padded lines, a line of the window is one run of elements.
    const int64_t run =
        algorithm == Algorithm::Direct && staging && staging->pads_lines ? image_.last().taps : 1;
    const int operand_bytes = size_of(types.operand);
    if (algorithm == Algorithm::Direct || algorithm == Algorithm::Depthwise) {
      padding_.resize(
          round_up(image_.groups * run * fold * types.steps(image_.channels) * types.width, kAlignment));
      fill_padding(padding_.data(), std::ssize(padding_) / operand_bytes, operand_bytes, source.padding);
    }
    if (algorithm == Algorithm::Depthwise) {
      const DepthwiseCall shared{
          .padding = padding_.data(), .skips_padding = kernel.skips_padding_, .group = kernel.group_};
      depthwise_.emplace(image_, types, panels, shared, fold, epilogue_, *kernel.machine_.pool, layout_);
      return;
    }
    GemmShape shape{.rows = image_.output_pixels(), .groups = image_.groups, .columns = image_.filters};
    if (algorithm == Algorithm::Direct) {
      if (form) winograd_.emplace(*form, image_, padding_.data(), epilogue_, kernel.machine_, layout_);
      if (form && is_integer(types.sum)) return;  // no tile fails
      windows_.emplace(image_, image_.last().taps / run, operand_bytes, padding_.data(),
                       kernel.skips_padding_);
      shape.segments = windows_->segments();
      shape.depth = image_.channels * run;
    } else {
      Nest<1> pixels;
      pixels.push({image_.images, {image_.image_pitch}});
      for (int i = 0; i < image_.rank; ++i) pixels.push({image_.axes[i].positions, {image_.axes[i].pitch}});
      shape.depth = algorithm == Algorithm::Empty ? 0 : image_.channels;
      pixels_.emplace(Nest<1>(), pixels, shape.depth, image_.channel_pitch, types, kernel.converter_);
    }
    gemm_.emplace(shape, types, windows_ ? static_cast<RowSource&>(*windows_) : *pixels_,
                  weights_.emplace(panels, shape, types), epilogue_, kernel.machine_, layout_);
  }

  std::string describe() const override {
    if (form_ || !gemm_) return cat(form_ ? form_->name() : "depthwise", epilogue_.describe());
    return cat(algorithm_ == Algorithm::Direct ? "direct, " : "pointwise, ", gemm_->describe());
  }

 private:
  void execute(const ScratchMemory& scratch) override {
    ThreadPool& pool = *kernel_.machine_.pool;
    image_.load(launch_.inputs[0], scratch, pool);
    epilogue_.take_addresses();
    if (pixels_) pixels_->data = image_.data;
    if (packed_now_ && unpacked_) {
      packed_now_->data = packed_.in(scratch);
      pack(launch_.inputs[1].data, launch_.inputs[1].dtype, *unpacked_, kernel_.types_, *packed_now_, pool);
    }
    if (depthwise_) return depthwise_->run(scratch);
    const std::span<const RowRun> failed = winograd_ ? winograd_->run(scratch) : std::span<const RowRun>();
    if (gemm_) winograd_ ? gemm_->run(failed, scratch) : gemm_->run(scratch);
  }

  const ConvKernel& kernel_;
  const Launch& launch_;
  Algorithm algorithm_;
  const WinogradForm* form_;
  Image image_;
  Epilogue epilogue_;
  // Weights that are not constant.
  std::optional<WeightLayout> unpacked_;
  std::optional<Panels> packed_now_;
  Scratch<> packed_;
  std::vector<std::byte> padding_;
  std::optional<WindowRows> windows_;
  std::optional<StridedRows> pixels_;
  std::optional<PackedPanels> weights_;
  std::optional<Gemm> gemm_;
  std::optional<Winograd> winograd_;
  std::optional<Depthwise> depthwise_;
};

std::unique_ptr<runtime::Command> ConvKernel::prepare(const Launch& launch) const {
  using enum ConvCommand::Algorithm;
  const Geometry geometry(conv_, launch);
  const SlidingAxis& axis = geometry.last();
  const int64_t terms = geometry.channels * geometry.outer_taps() * axis.taps;
  const bool is_pointwise =
      geometry.groups == 1 &&
      std::all_of(geometry.axes, geometry.axes + geometry.rank, [](const SlidingAxis& a) {
        return a.taps == 1 && a.stride == 1 && a.pad == 0 && a.positions <= a.extent;
      });
  const auto algorithm = terms == 0 ? Empty : group_ > 0 ? Depthwise : is_pointwise ? Pointwise : Direct;

  const WinogradForm* form = nullptr;
  double least = static_cast<double>(geometry.output_pixels()) *
                 static_cast<double>(types_.steps(terms) * round_up(geometry.filters, types_.loop->lanes));
  for (const std::unique_ptr<WinogradForm>& candidate : forms_) {
    if (const double cost = candidate->cost(geometry); cost < least)
      std::tie(least, form) = std::pair(cost, candidate.get());
  }

  std::optional<Staging> staging(std::in_place);
  staging->pads_lines = algorithm == Direct && !form && has_runs(geometry.groups, geometry.channels, axis);
  const int64_t fold = algorithm == Depthwise ? cpu::Depthwise::fold_of(geometry, types_) : 1;
  staging->pads_lines |= fold > 1;
  staging->spare_pixels = joins_taps_ ? types_.kr : fold - 1;
  staging->repeats = group_ == 1 ? geometry.filters : 1;
  staging->group_pitch = round_up(geometry.channels * staging->repeats, joins_taps_ ? 1 : types_.kr);
  const bool is_readable =
      !converter_.converts() && geometry.channels % types_.kr == 0 && geometry.channel_pitch == 1;
  if (algorithm == Empty || algorithm == Pointwise ||
      (is_readable && !staging->pads_lines && staging->repeats == 1))
    staging.reset();
  return std::make_unique<ConvCommand>(*this, launch, geometry, algorithm, form, fold, staging);
}

const KernelRegistration conv_kernel(typeid(ir::Conv), make_kernel<ConvKernel>);

}  // namespace
}  // namespace sardonyx::cpu
