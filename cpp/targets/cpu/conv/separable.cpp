// The SeparableConv kernel. It expands a band of lines, one panel of channels at a time, into a ring that the
// depthwise loop reads while it is still in L1.
#include "targets/cpu/conv/separable.h"

#include <utility>

#include "core/error.h"
#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/conv/isa/depthwise.h"
#include "targets/cpu/conv/weights.h"
#include "targets/cpu/conv/window_rows.h"
#include "targets/cpu/gemm/gemm.h"

namespace sardonyx::cpu {
namespace {

// A task starts by expanding lines that its neighbour expands too, so it should have many more than those.
// Even a few are better than dividing by panels, which sends the wide tensor from core to core.
constexpr int64_t kTaskLines = 28;
constexpr int64_t kFewestTaskLines = 7;
constexpr int64_t kRunsPerThread = 4;

// As long as a line of a stem's window, and as the widest panel: four of the widest vectors.
alignas(kAlignment) constexpr float kZeros[std::max<size_t>(
    ir::Conv::kFewChannels * SeparableConv::kMostStemTaps, 4 * kAlignment / sizeof(float))] = {};

using Input = SeparableConv::Input;

// One of the convolutions, ready to run.
struct Stage {
  Stage(ir::Value weights, bool depthwise, const ProgramSplit& inner, const GemmTypes& types,
        const Machine& machine)
      : panels(pack_constant_weights(weights, 1, depthwise, types, *machine.pool)),
        in_registers(inner.epilogue) {
    ir::Program program = inner.rest;
    if (program.empty()) return;
    if (program.back().dtype != DType::Float32)
      program.push_back({ScalarOp::Cast, DType::Float32, {static_cast<int>(program.size()) - 1}});
    rest.emplace(program, DType::Float32, machine.isa);
  }

  TileEpilogue tile_epilogue(const Argument& bias, int64_t channel) const {
    TileEpilogue steps = in_registers;
    if (steps.addend_count > 0) steps.addends[0] = {reinterpret_cast<const float*>(bias.data) + channel, 0};
    return steps;
  }
  void finish(float* sums, int64_t pitch, int64_t rows, int64_t columns) const {
    if (rest) rest->run_in_place(sums, pitch, rows, columns);
  }

  std::shared_ptr<const Panels> panels;
  TileEpilogue in_registers;
  std::optional<CompiledProgram> rest;  // which leaves float32
};

class SeparableKernel final : public Kernel {
 public:
  SeparableKernel(const ir::Node& node, const Machine& machine)
      : Kernel(machine),
        block_(*node.as<SeparableConv>()),
        types_(GemmTypes::plain(DType::Float32, machine)),
        expand_(node.inputs[Input::ExpandWeights], false, block_.expand, types_, machine),
        depthwise_(node.inputs[Input::DepthwiseWeights], true, block_.depthwise, types_, machine),
        skips_padding_(are_finite(*depthwise_.panels, types_)),
        input_converter_(node.inputs[Input::Image].dtype(), DType::Float32, machine.isa),
        plain_converter_(DType::Float32, DType::Float32, machine.isa),
        epilogue_(node, DType::Float32, machine.isa) {
    if (const ir::Value weights = node.inputs[Input::ProjectWeights])
      project_ = pack_constant_weights(weights, 1, false, types_, *machine.pool);
  }

  bool holds_input(size_t index) const override {
    return index == Input::ExpandWeights || index == Input::DepthwiseWeights ||
           (index == Input::ProjectWeights && project_);
  }

  std::unique_ptr<runtime::Command> prepare(const Launch& launch) const override;

  std::optional<double> flops(const Launch& launch) const override {
    const Shape& result = launch.outputs[0].shape;
    const auto weights = [&](Input input) {
      return static_cast<double>(element_count(launch.inputs[input].shape));
    };
    const Shape& image = launch.inputs[Input::Image].shape;
    const int64_t expanded = has_stem() ? launch.sizes[4] * launch.sizes[5] : image[1] * image[2];
    const double later = weights(Input::DepthwiseWeights) + (project_ ? weights(Input::ProjectWeights) : 0);
    return 2 * static_cast<double>(result[0]) *
           (static_cast<double>(expanded) * weights(Input::ExpandWeights) +
            static_cast<double>(result[1] * result[2]) * later);
  }

 private:
  class SeparableCommand;

  bool has_stem() const { return !block_.stem_strides.empty(); }

  const SeparableConv& block_;
  GemmTypes types_;
  Stage expand_;
  Stage depthwise_;
  bool skips_padding_;
  std::shared_ptr<const Panels> project_;
  BlockConverter input_converter_;
  BlockConverter plain_converter_;
  CompiledEpilogue epilogue_;
};

// Tasks take runs of lines of one image. Either each does all the panels and projects band by band, or each
// does one panel and the projection is a product of its own. Both add up every sum in the same order.
class SeparableKernel::SeparableCommand final : public Command {
 public:
  SeparableCommand(const SeparableKernel& kernel, const Launch& launch, const Geometry& source,
                   const std::optional<Staging>& staging)
      : kernel_(kernel),
        inputs_(launch.inputs),
        epilogue_(kernel.epilogue_, launch),
        image_(source, staging, kernel.input_converter_, layout_),
        channels_(launch.inputs[Input::ExpandWeights].shape[0]),
        results_(launch.outputs[0].shape[3]),
        panel_(kernel.expand_.panels->width),
        panels_(kernel.expand_.panels->count),
        loops_(loops<DepthwiseLoops>(kernel.machine_.isa)),
        pitch_(loops_.ring_pitch) {
    const Shape& taps = launch.inputs[Input::DepthwiseWeights].shape;
    for (int i = 0; i < 2; ++i) {
      axes_[i] = {source.axes[i].positions,
                  0,
                  launch.outputs[0].shape[1 + i],
                  taps[1 + i],
                  kernel.block_.strides[i],
                  1,
                  launch.sizes[i]};
    }
    choose_bands(kernel.machine_.caches, kernel.machine_.threads());
    if (kernel.has_stem()) {
      windows_.emplace(image_, 1, kFloat, reinterpret_cast<const std::byte*>(kZeros), /*skips_zeros=*/false);
    }
    const int64_t band_pixels = band_ * axes_[1].positions,
                  threads = std::min<int64_t>(tasks(), kernel.machine_.threads());
    ring_memory_ = layout_.add<float>(rings_ * ring_floats_, threads);
    filtered_ = layout_.add<float>(band_pixels * (all_panels_ ? channels_ : panel_), threads);
    sums_ = layout_.add<float>(kernel.project_ && all_panels_ ? band_pixels * results_ : 0, threads);
    lines_ = layout_.add<const std::byte*>(band_ * axes_[0].taps, threads);
    table_ = layout_.add(windows_ ? ring_lines_ * axes_[1].extent * windows_->scratch_per_row() : 0, threads);
    if (!kernel.project_ || all_panels_) return;

    const GemmShape shape{.rows = image_.images * axes_[0].positions * axes_[1].positions,
                          .columns = results_,
                          .depth = channels_};
    whole_memory_ = layout_.add<float>(shape.rows * channels_);
    projection_.emplace(shape, kernel.types_,
                        pixels_.emplace(Nest<1>(), nest_of({shape.rows}, {channels_}, 0, 1), channels_, 1,
                                        kernel.types_, kernel.plain_converter_),
                        weights_.emplace(*kernel.project_, shape, kernel.types_), epilogue_, kernel.machine_,
                        layout_);
  }

  std::string describe() const override {
    return cat(kernel_.has_stem() ? "direct" : "pointwise", ", depthwise",
               kernel_.project_ ? ", pointwise" : "");
  }

 private:
  void choose_bands(const Caches& caches, int threads) {
    const SlidingAxis& y = axes_[0];
    const size_t weight_bytes =
        kernel_.expand_.panels->bytes() + (kernel_.project_ ? kernel_.project_->bytes() : 0);
    const int64_t fewest_runs = divide_up(threads, image_.images);
    // Tasks that take all the channels go through all the weights for each band, so those must stay in L2.
    all_panels_ = static_cast<int64_t>(weight_bytes) <= caches.l2 &&
                  (fewest_runs == 1 || y.positions / fewest_runs * y.stride >= kFewestTaskLines);
    const int64_t tasks_each = image_.images * (all_panels_ ? 1 : panels_);
    const int64_t wanted_runs = threads == 1 ? 1 : divide_up(kRunsPerThread * threads, tasks_each);
    runs_ = std::clamp<int64_t>(y.positions * y.stride / kTaskLines, 1, std::min(wanted_runs, y.positions));
    runs_ = all_panels_ ? round_up(runs_, fewest_runs) : std::max(runs_, divide_up(threads, tasks_each));
    runs_ = std::min(runs_, y.positions);

    const int64_t line_bytes = std::max<int64_t>(axes_[1].extent, 1) * pitch_ * kFloat;
    const int64_t longest = divide_up(y.positions, runs_);
    // What a band adds to one panel's ring stays in L1.
    band_ = divide_up(longest,
                      divide_up(longest, std::max<int64_t>(caches.l1 * 5 / 8 / (y.stride * line_bytes), 1)));
    ring_lines_ = std::clamp<int64_t>(y.extent, 1, (band_ - 1) * y.stride + y.taps);
    ring_floats_ = round_up((ring_lines_ * axes_[1].extent + 2 * kRingMargin) * pitch_, kAlignment);
    // Lines are carried from band to band, so with several bands each panel needs a ring of its own.
    rings_ = all_panels_ && band_ < longest ? panels_ : 1;
  }

  int64_t tasks() const { return image_.images * runs_ * (all_panels_ ? 1 : panels_); }

  void execute(const ScratchMemory& scratch) override {
    ThreadPool& pool = *kernel_.machine_.pool;
    image_.load(inputs_[Input::Image], scratch, pool);
    epilogue_.take_addresses();
    whole_ = projection_ ? whole_memory_.in(scratch) : nullptr;
    const int64_t blocks = all_panels_ ? 1 : panels_;
    pool.run(tasks(), [&](int64_t task, int thread) {
      run_task(task / blocks / runs_, task / blocks % runs_, task % blocks,
               {ring_memory_.in(scratch, thread), filtered_.in(scratch, thread), sums_.in(scratch, thread),
                lines_.in(scratch, thread), table_.in(scratch, thread)});
    });
    if (!projection_ || !pixels_) return;
    pixels_->data = reinterpret_cast<const std::byte*>(whole_);
    projection_->run(scratch);
  }

  struct Buffers {
    float* rings;
    float* filtered;
    float* sums;
    const std::byte** lines;
    std::byte* table;  // of a stem's windows
  };
  // Output lines, and the input lines that they need and no earlier band did.
  struct Band {
    int64_t image;
    int64_t begin;
    int64_t end;
    int64_t input_begin;
    int64_t input_end;
    int64_t first_pixel;  // in the output
    int64_t pixels;
  };

  void run_task(int64_t image, int64_t run, int64_t first_panel, const Buffers& buffers) const {
    const SlidingAxis& y = axes_[0];
    const auto input_line = [&](int64_t line, int64_t tap) {
      return std::clamp<int64_t>(line * y.stride - y.pad + tap, 0, y.extent);
    };
    const int64_t begin = y.positions * run / runs_, end = y.positions * (run + 1) / runs_;
    for (Band band{image, begin, begin, 0, input_line(begin, 0)}; band.end < end;) {
      band.begin = std::exchange(band.end, std::min(band.end + band_, end));
      band.input_begin = std::exchange(band.input_end, input_line(band.end - 1, y.taps));
      band.first_pixel = (image * y.positions + band.begin) * axes_[1].positions;
      band.pixels = (band.end - band.begin) * axes_[1].positions;
      for (int64_t panel = first_panel; panel < (all_panels_ ? panels_ : first_panel + 1); ++panel) {
        float* const ring = buffers.rings + kRingMargin * pitch_ + (rings_ > 1 ? panel * ring_floats_ : 0);
        const int64_t channel = panel * panel_, count = std::min(panel_, channels_ - channel);
        expand(band, channel, count, ring, buffers);
        filter(band, channel, count, ring, buffers);
      }
      if (kernel_.project_ && all_panels_) project(band, buffers);
    }
  }

  void expand(const Band& band, int64_t channel, int64_t count, float* ring, const Buffers& buffers) const {
    const int64_t width = axes_[1].extent;
    for (int64_t line = band.input_begin, lines = 0; line < band.input_end && width > 0; line += lines) {
      const int64_t slot = line % ring_lines_;
      lines = std::min(band.input_end - line, ring_lines_ - slot);
      float* const sums = ring + slot * width * pitch_;
      GemmCall call{.c = sums,
                    .c_pitch = pitch_ * kFloat,
                    .rows = lines * width,
                    .columns = count,
                    .depth = image_.channels * image_.last().taps,
                    .segments = image_.axes[0].taps,
                    .epilogue = kernel_.expand_.tile_epilogue(inputs_[Input::ExpandBias], channel)};
      if (windows_) {
        windows_->fetch(0, (band.image * axes_[0].extent + line) * width, call.rows, buffers.table, call);
      } else {
        call.a = image_.data + (band.image * image_.image_pitch + line * image_.axes[0].pitch) * kFloat;
        call.a_pitch = image_.axes[1].pitch * kFloat;
      }
      kernel_.expand_.panels->multiply(call, 0, channel);
      kernel_.expand_.finish(sums, pitch_, lines * width, count);
    }
  }

  void filter(const Band& band, int64_t channel, int64_t count, const float* ring,
              const Buffers& buffers) const {
    const SlidingAxis &y = axes_[0], &x = axes_[1];
    const bool last = !kernel_.project_;
    float* sums = buffers.filtered + (all_panels_ && !last ? channel : 0);
    int64_t pitch = all_panels_ && !last ? channels_ : count;
    if (whole_) {
      sums = whole_ + band.first_pixel * channels_ + channel;
      pitch = channels_;
    }
    const Epilogue::Sums results = epilogue_.sums_at(band.first_pixel, last ? channel : 0, sums, pitch);
    if (last) {
      sums = results.floats();
      pitch = results.pitch / kFloat;
    }
    const Panels& weights = *kernel_.depthwise_.panels;
    const std::byte** line = buffers.lines;
    for (int64_t i = band.begin; i < band.end; ++i) {
      for (int64_t tap = 0, at = i * y.stride - y.pad; tap < y.taps; ++tap, ++at) {
        const float* const pixels =
            ring + (at < ring_lines_ ? std::max<int64_t>(at, 0) : at % ring_lines_) * x.extent * pitch_;
        *line++ = y.holds(at) ? reinterpret_cast<const std::byte*>(pixels) : nullptr;
      }
    }
    loops_.convolve[0][0](
        {.lines = buffers.lines,
         .line_count = y.taps,
         .height = band.end - band.begin,
         .width = x.extent,
         .padding = kZeros,
         .skips_padding = kernel_.skips_padding_,
         .pixel_pitch = pitch_,
         .in_ring = true,
         .first = -x.pad,
         .stride = x.stride,
         .dilation = 1,
         .taps = x.taps,
         .weights = weights.data + channel * kFloat,
         .weight_pitch = weights.width,
         .output = sums,
         .output_pitch = pitch,
         .count = x.positions,
         .channels = count,
         .epilogue = last ? epilogue_.tile_epilogue(band.first_pixel, channel)
                          : kernel_.depthwise_.tile_epilogue(inputs_[Input::DepthwiseBias], channel)});
    if (last) return epilogue_.store(results, band.first_pixel, band.pixels, channel, count);
    kernel_.depthwise_.finish(sums, pitch, band.pixels, count);
  }

  void project(const Band& band, const Buffers& buffers) const {
    const Epilogue::Sums sums = epilogue_.sums_at(band.first_pixel, 0, buffers.sums, results_);
    GemmCall call{.a = buffers.filtered,
                  .a_pitch = channels_ * kFloat,
                  .c = sums.data,
                  .c_pitch = sums.pitch,
                  .rows = band.pixels,
                  .columns = results_,
                  .depth = channels_,
                  .epilogue = epilogue_.tile_epilogue(band.first_pixel, 0)};
    kernel_.project_->multiply(call, 0, 0);
    epilogue_.store(sums, band.first_pixel, band.pixels, 0, results_);
  }

  static constexpr int64_t kFloat = sizeof(float);

  const SeparableKernel& kernel_;
  const std::vector<Argument>& inputs_;
  Epilogue epilogue_;
  Image image_;                        // under the first convolution
  std::optional<WindowRows> windows_;  // of a stem
  SlidingAxis axes_[2];                // of the depthwise convolution
  const int64_t channels_;
  const int64_t results_;
  const int64_t panel_;  // channels in each
  const int64_t panels_;
  const DepthwiseLoops& loops_;
  const int64_t pitch_;  // of a pixel in a ring
  bool all_panels_;
  int64_t runs_;  // in an image
  int64_t band_;  // output lines
  int64_t ring_lines_;
  int64_t ring_floats_;
  int64_t rings_;
  Scratch<float> ring_memory_, filtered_, sums_;
  Scratch<const std::byte*> lines_;
  Scratch<> table_;
  // When the projection comes afterwards, on all of the depthwise result.
  Scratch<float> whole_memory_;
  float* whole_ = nullptr;
  std::optional<StridedRows> pixels_;
  std::optional<PackedPanels> weights_;
  std::optional<Gemm> projection_;
};

std::unique_ptr<runtime::Command> SeparableKernel::prepare(const Launch& launch) const {
  Geometry image(launch.inputs[Input::Image]);
  for (int i = 0; i < 2 && has_stem(); ++i) {
    SlidingAxis& stem = image.axes[i];
    stem.taps = launch.inputs[Input::ExpandWeights].shape[1 + i];
    stem.stride = block_.stem_strides[i];
    stem.pad = launch.sizes[2 + i];
    stem.positions = launch.sizes[4 + i];
  }
  const bool is_readable = !has_stem() && !input_converter_.converts() && image.channel_pitch == 1 &&
                           image.axes[0].pitch == image.axes[1].extent * image.axes[1].pitch;
  const Staging staging{.pads_lines = has_stem(), .group_pitch = image.channels};
  return std::make_unique<SeparableCommand>(*this, launch, image,
                                            is_readable ? std::nullopt : std::optional(staging));
}

const KernelRegistration separable_kernel(typeid(SeparableConv), make_kernel<SeparableKernel>);

}  // namespace
}  // namespace sardonyx::cpu
