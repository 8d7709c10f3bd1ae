// The SeparableConv kernel. It expands a band of lines, one panel of channels at a time, into a ring that the
// depthwise loop reads while it is still in L1.
#include "targets/cpu/conv/separable.h"

#include <utility>

#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/conv/weights.h"
#include "targets/cpu/conv/window_rows.h"
#include "targets/cpu/isa/depthwise.h"
#include "targets/cpu/matmul/multiplication.h"

namespace sardonyx::cpu {
namespace {

// What a band adds to one panel's ring.
constexpr int64_t kBandBytes = 20 << 10;
// A task starts by expanding lines that its neighbour expands too, so it should have many more than those.
// Even a few are better than dividing by panels, which sends the wide tensor from core to core.
constexpr int64_t kTaskLines = 28;
constexpr int64_t kFewestTaskLines = 7;
constexpr int64_t kTasksPerThread = 4;
// Tasks that take all the channels go through all the weights for each band, so those must stay in L2.
constexpr int64_t kResidentBytes = 512 << 10;

using Input = SeparableConv::Input;

// One of the convolutions, ready to run.
struct Stage {
  Stage(ir::Value weights, bool depthwise, const SeparableConv::Inner& inner, const Machine& machine)
      : types(DType::Float32, weights.dtype(), machine.isa, /*plain=*/true),
        panels(pack_constant_weights(weights, 1, depthwise, types, *machine.pool)),
        finish(inner.finish) {
    if (inner.rest.empty()) return;
    ir::Program program = inner.rest;
    if (const auto ending = RoundedEnding::match(program, {}, machine.isa)) {
      round = ending->loop.round_in_place;
      return;
    }
    if (program.back().dtype != DType::Float32) {
      program.push_back({ScalarOp::Cast, DType::Float32, {static_cast<int>(program.size()) - 1}});
    }
    rest.emplace(program, DType::Float32, machine.isa);
  }

  // Some rows by the panels from `column` on.
  void multiply(Product product, int64_t column) const {
    product.b = panels->at(0, column / panels->width);
    product.b_pitch = panels->step_bytes;
    product.panel_pitch = product.upcoming_bytes = panels->panel_bytes;
    product.panel_vectors = static_cast<int>(panels->width / types.loop->lanes);
    product.upcoming = static_cast<const std::byte*>(product.b) + panels->panel_bytes;
    types.loop->multiply(product);
  }

  FactorTypes types;
  std::shared_ptr<const Panels> panels;
  Finish finish;
  // What is left after the Finish: a rounding, a program, or nothing.
  decltype(RoundingLoop::round_in_place) round = nullptr;
  std::optional<CompiledProgram> rest;
};

// A stage's own epilogue, on sums that lie in scratch memory.
class InnerEpilogue {
 public:
  InnerEpilogue(const Stage& stage, const Argument& bias) : stage_(stage), bias_(bias) {}

  Finish finish_at(int64_t channel) const {
    Finish finish = stage_.finish;
    if (finish.addend_count > 0)
      finish.addends[0] = {reinterpret_cast<const float*>(bias_.data) + channel, 0};
    return finish;
  }

  void complete(float* sums, int64_t pitch, int64_t rows, int64_t columns) const {
    if (stage_.round) stage_.round(sums, pitch, rows, columns);
    if (!stage_.rest) return;
    thread_local Launch block{.outputs = {{DType::Float32, {0, 0}, {0, 1}}}};
    Argument& place = block.outputs[0];
    place.data = reinterpret_cast<std::byte*>(sums);
    place.shape = {rows, columns};
    place.strides[0] = pitch;
    Epilogue(*stage_.rest, block).store(sums, pitch, 0, rows, 0, columns);
  }

 private:
  const Stage& stage_;
  const Argument& bias_;
};

class SeparableKernel final : public Kernel {
 public:
  SeparableKernel(const ir::Node& node, const Machine& machine)
      : block_(*node.as<SeparableConv>()),
        expand_(node.inputs[Input::ExpandWeights], false, block_.expand, machine),
        depthwise_(node.inputs[Input::DepthwiseWeights], true, block_.depthwise, machine),
        input_converter_(node.inputs[Input::Image].dtype(), DType::Float32, machine.isa),
        plain_converter_(DType::Float32, DType::Float32, machine.isa),
        epilogue_(node, DType::Float32, machine.isa) {
    if (const ir::Value weights = node.inputs[Input::ProjectWeights]) {
      project_.emplace(weights, false, SeparableConv::Inner{}, machine);
    }
  }

  bool holds_input(size_t index) const override {
    return index == Input::ExpandWeights || index == Input::DepthwiseWeights ||
           (index == Input::ProjectWeights && project_);
  }

  std::string describe(const Launch&) const override {
    return cat(has_stem() ? "direct" : "pointwise", ", depthwise", project_ ? ", pointwise" : "");
  }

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
  class Run;

  bool has_stem() const { return !block_.stem_strides.empty(); }
  void execute(const Launch& launch, Stream& stream) const override;

  const SeparableConv& block_;
  Stage expand_;
  Stage depthwise_;
  std::optional<Stage> project_;
  BlockConverter input_converter_;
  BlockConverter plain_converter_;
  SplitEpilogue epilogue_;
};

// Tasks take runs of lines of one image. Either each does all the panels and projects band by band, or each
// does one panel and the projection is a product of its own. Both add up every sum in the same order.
class SeparableKernel::Run {
 public:
  Run(const SeparableKernel& kernel, const Launch& launch, int threads)
      : kernel_(kernel),
        expanded_(kernel.expand_, launch.inputs[Input::ExpandBias]),
        filtered_(kernel.depthwise_, launch.inputs[Input::DepthwiseBias]),
        output_(kernel.epilogue_, launch),
        image_(launch.inputs[Input::Image]),
        channels_(launch.inputs[Input::ExpandWeights].shape[0]),
        results_(launch.outputs[0].shape[3]),
        panel_(kernel.expand_.panels->width),
        panels_(kernel.expand_.panels->count),
        loops_(loops<DepthwiseLoops>(kernel.depthwise_.types.isa)),
        pitch_(loops_.ring_pitch) {
    const Shape& taps = launch.inputs[Input::DepthwiseWeights].shape;
    for (int i = 0; i < 2; ++i) {
      if (SlidingAxis& stem = image_.axes[i]; kernel.has_stem()) {
        stem.taps = launch.inputs[Input::ExpandWeights].shape[1 + i];
        stem.stride = kernel.block_.stem_strides[i];
        stem.pad = launch.sizes[2 + i];
        stem.positions = launch.sizes[4 + i];
      }
      axes_[i] = {image_.axes[i].positions,
                  0,
                  launch.outputs[0].shape[1 + i],
                  taps[1 + i],
                  kernel.block_.strides[i],
                  1,
                  launch.sizes[i]};
    }
    const SlidingAxis& y = axes_[0];
    const size_t weight_bytes =
        kernel.expand_.panels->bytes() + (kernel.project_ ? kernel.project_->panels->bytes() : 0);
    const int64_t fewest_runs = divide_up(threads, image_.images);
    all_panels_ = static_cast<int64_t>(weight_bytes) <= kResidentBytes &&
                  (fewest_runs == 1 || y.positions / fewest_runs * y.stride >= kFewestTaskLines);
    const int64_t tasks_each = image_.images * (all_panels_ ? 1 : panels_);
    const int64_t wanted_runs = threads == 1 ? 1 : divide_up(kTasksPerThread * threads, tasks_each);
    runs_ = std::clamp<int64_t>(y.positions * y.stride / kTaskLines, 1, std::min(wanted_runs, y.positions));
    if (all_panels_) runs_ = std::min(round_up(runs_, fewest_runs), y.positions);

    const int64_t line_bytes = std::max<int64_t>(axes_[1].extent, 1) * pitch_ * kFloat;
    const int64_t longest = divide_up(y.positions, runs_);
    band_ =
        divide_up(longest, divide_up(longest, std::max<int64_t>(kBandBytes / (y.stride * line_bytes), 1)));
    ring_lines_ = std::clamp<int64_t>(y.extent, 1, (band_ - 1) * y.stride + y.taps);
    ring_floats_ = round_up((ring_lines_ * axes_[1].extent + 2 * kRingMargin) * pitch_, kAlignment);
    // Lines are carried from band to band, so with several bands each panel needs a ring of its own.
    rings_ = all_panels_ && band_ < longest ? panels_ : 1;
  }

  void run(Stream& stream) {
    const SlidingAxis &rows = image_.axes[0], &columns = image_.axes[1];
    const bool readable = !kernel_.has_stem() && !kernel_.input_converter_.converts() &&
                          image_.channel_pitch == 1 && rows.pitch == columns.extent * columns.pitch;
    const Staging staging{.pads_lines = kernel_.has_stem(), .group_pitch = image_.channels};
    const size_t staged_bytes = readable ? 0 : staging.bytes(image_, sizeof(float));
    const int64_t pixels = image_.images * axes_[0].positions * axes_[1].positions;
    const bool projects_later = kernel_.project_ && !all_panels_;
    std::byte* const shared =
        stream.shared_scratch(staged_bytes + (projects_later ? pixels * channels_ * sizeof(float) : 0));
    if (!readable) staging.apply(image_, kernel_.input_converter_, shared, stream.pool());
    if (projects_later) whole_ = reinterpret_cast<float*>(shared + staged_bytes);

    if (kernel_.has_stem()) {
      alignas(kAlignment) static constexpr float kZeros[kFewChannels * SeparableConv::kMostStemTaps] = {};
      windows_.emplace(image_, 1, kFloat, reinterpret_cast<const std::byte*>(kZeros), /*skips_zeros=*/false);
    }

    const int64_t band_pixels = band_ * axes_[1].positions;
    ScratchLayout layout;
    const auto rings = layout.add<float>(rings_ * ring_floats_),
               filtered = layout.add<float>(band_pixels * (all_panels_ ? channels_ : panel_)),
               sums = layout.add<float>(kernel_.project_ && all_panels_ ? band_pixels * results_ : 0);
    const auto lines = layout.add<const std::byte*>(axes_[0].taps);
    const auto table =
        layout.add<std::byte>(windows_ ? ring_lines_ * axes_[1].extent * windows_->scratch_per_row() : 0);
    const Scratch scratch = stream.thread_scratch(layout.bytes());
    const int64_t blocks = all_panels_ ? 1 : panels_;
    stream.pool().run(image_.images * runs_ * blocks, [&](int64_t task, int thread) {
      std::byte* const own = scratch.of(thread);
      run_task(task / blocks / runs_, task / blocks % runs_, task % blocks,
               {rings.in(own), filtered.in(own), sums.in(own), lines.in(own), table.in(own)});
    });
    if (!projects_later) return;

    const Nest<1> one_batch;
    Nest<1> all_pixels;
    all_pixels.push({pixels, {channels_}});
    const Stage& project = *kernel_.project_;
    multiply({.rows = pixels, .columns = results_, .depth = channels_}, project.types,
             StridedRows(shared + staged_bytes, one_batch, all_pixels, channels_, 1, project.types,
                         kernel_.plain_converter_),
             {.panels = project.panels.get(), .converter = &kernel_.plain_converter_}, output_, stream);
  }

 private:
  struct Workspace {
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

  void run_task(int64_t image, int64_t run, int64_t first_panel, const Workspace& workspace) const {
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
        float* const ring = workspace.rings + kRingMargin * pitch_ + (rings_ > 1 ? panel * ring_floats_ : 0);
        const int64_t channel = panel * panel_, count = std::min(panel_, channels_ - channel);
        expand(band, channel, count, ring, workspace);
        filter(band, channel, count, ring, workspace);
      }
      if (kernel_.project_ && all_panels_) project(band, workspace);
    }
  }

  void expand(const Band& band, int64_t channel, int64_t count, float* ring,
              const Workspace& workspace) const {
    const int64_t width = axes_[1].extent;
    for (int64_t line = band.input_begin, lines = 0; line < band.input_end && width > 0; line += lines) {
      const int64_t slot = line % ring_lines_;
      lines = std::min(band.input_end - line, ring_lines_ - slot);
      float* const sums = ring + slot * width * pitch_;
      Product product{.c = sums,
                      .c_pitch = pitch_ * kFloat,
                      .rows = lines * width,
                      .columns = count,
                      .depth = image_.channels * image_.last().taps,
                      .segments = image_.axes[0].taps,
                      .finish = expanded_.finish_at(channel)};
      if (windows_) {
        windows_->fetch(0, (band.image * axes_[0].extent + line) * width, product.rows, workspace.table,
                        product);
      } else {
        product.a = image_.data + (band.image * image_.image_pitch + line * image_.axes[0].pitch) * kFloat;
        product.a_pitch = image_.axes[1].pitch * kFloat;
      }
      kernel_.expand_.multiply(product, channel);
      expanded_.complete(sums, pitch_, lines * width, count);
    }
  }

  void filter(const Band& band, int64_t channel, int64_t count, const float* ring,
              const Workspace& workspace) const {
    const SlidingAxis &y = axes_[0], &x = axes_[1];
    const bool last = !kernel_.project_;
    float* sums = workspace.filtered + (all_panels_ && !last ? channel : 0);
    int64_t pitch = all_panels_ && !last ? channels_ : count;
    if (whole_) {
      sums = whole_ + band.first_pixel * channels_ + channel;
      pitch = channels_;
    } else if (last && output_.is_direct()) {
      sums = reinterpret_cast<float*>(output_.place(band.first_pixel, channel));
      pitch = output_.pitch() / kFloat;
    }
    const Panels& weights = *kernel_.depthwise_.panels;
    DepthwiseLine line{.lines = workspace.lines,
                       .line_count = y.taps,
                       .width = x.extent,
                       .pixel_pitch = pitch_,
                       .in_ring = true,
                       .first = -x.pad,
                       .stride = x.stride,
                       .dilation = 1,
                       .taps = x.taps,
                       .weights = weights.data + channel * kFloat,
                       .weight_pitch = weights.width,
                       .output_pitch = pitch,
                       .count = x.positions,
                       .channels = count,
                       .finish = filtered_.finish_at(channel)};

    for (int64_t i = 0; i < band.end - band.begin; ++i) {
      for (int64_t tap = 0; tap < y.taps; ++tap) {
        const int64_t at = (band.begin + i) * y.stride - y.pad + tap;
        const int64_t slot = at < ring_lines_ ? at : at % ring_lines_;
        workspace.lines[tap] = at >= 0 && at < y.extent
                                   ? reinterpret_cast<const std::byte*>(ring + slot * x.extent * pitch_)
                                   : nullptr;
      }
      line.output = sums + i * x.positions * pitch;
      if (last) line.finish = output_.finish_at(band.first_pixel + i * x.positions, channel);
      loops_.convolve[static_cast<int>(Arithmetic::Float32)](line);
    }
    if (last) return output_.store(sums, pitch, band.first_pixel, band.pixels, channel, count);
    filtered_.complete(sums, pitch, band.pixels, count);
  }

  void project(const Band& band, const Workspace& workspace) const {
    void* const sums =
        output_.is_direct() ? static_cast<void*>(output_.place(band.first_pixel, 0)) : workspace.sums;
    kernel_.project_->multiply({.a = workspace.filtered,
                                .a_pitch = channels_ * kFloat,
                                .c = sums,
                                .c_pitch = output_.is_direct() ? output_.pitch() : results_ * kFloat,
                                .rows = band.pixels,
                                .columns = results_,
                                .depth = channels_,
                                .finish = output_.finish_at(band.first_pixel, 0)},
                               0);
    output_.store(sums, results_, band.first_pixel, band.pixels, 0, results_);
  }

  static constexpr int64_t kFloat = sizeof(float);

  const SeparableKernel& kernel_;
  const InnerEpilogue expanded_;
  const InnerEpilogue filtered_;
  const Output output_;
  Geometry image_;                     // under the first convolution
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
  float* whole_ = nullptr;  // all of the depthwise result, when the projection comes afterwards
};

void SeparableKernel::execute(const Launch& launch, Stream& stream) const {
  Run(*this, launch, stream.pool().threads()).run(stream);
}

const KernelRegistration registration(typeid(SeparableConv), make_kernel<SeparableKernel>);

}  // namespace
}  // namespace sardonyx::cpu
