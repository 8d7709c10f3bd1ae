// Quantized 3x3 convolutions by Winograd's F(2x2, 3x3): the same integers from 2.25 times fewer products.
//
// Both factors are bytes, or int16 differences of two bytes, which is all that lowerings make. So their
// transforms fit in int16. Sums may wrap on the way, and only four times the result must fit in int32.
#include "targets/cpu/isa/integer_winograd.h"

#include <array>
#include <utility>

#include "core/error.h"
#include "core/weight_memory.h"
#include "ir/primitives.h"
#include "targets/cpu/matmul/panels.h"
#include "targets/cpu/program.h"

namespace sardonyx::cpu {
namespace {

constexpr int kPoints = 16;
constexpr int64_t kMostChannels = INT32_MAX / (4 * 9 * 255 * 255);
// With fewer channels or filters the transforms cost more than they save, and with fewer pixels the weights.
constexpr int64_t kFewestChannels = 32;
constexpr int64_t kFewestPixels = 25;
// A task is a block of tiles by a group of filters. The block is short while all weights stay in L2.
constexpr int64_t kGroupPanels = 4;
constexpr int64_t kResidentBytes = 256 << 10;
constexpr int64_t kShortBlock = 2 * kRowMultiple;
constexpr int64_t kLongBlock = 5 * kRowMultiple;
constexpr int64_t kGrainElements = 16 << 10;

// inputs, sizes and outputs as for ir::Conv.
struct IntegerWinograd final : ir::Primitive {
  std::string_view name() const override { return "Conv"; }
  std::string attributes() const override { return "integer Winograd"; }
  bool takes_epilogue() const override { return true; }
};

std::array<int, 4> transform_taps(int a, int b, int c) { return {2 * a, a + b + c, a - b + c, 2 * c}; }

class IntegerWinogradKernel final : public Kernel {
 public:
  IntegerWinogradKernel(const ir::Node& node, const Machine& machine)
      : loops_(loops<IntegerWinogradLoops>(machine.isa)),
        product_(loops<ProductLoops>(machine.isa).by_arithmetic[static_cast<int>(Arithmetic::Int16Pairs)]),
        converter_(node.inputs[0].dtype(), DType::Int16, machine.isa),
        program_(node.program, DType::Int32, machine.isa),
        filters_(node.inputs[1].dim(0).hint()),
        channels_(node.inputs[1].dim(3).hint()),
        pairs_(divide_up(channels_, 2)),
        width_(int64_t{product_.lanes} * product_.max_panel_vectors),
        columns_(divide_up(divide_up(filters_, width_), divide_up(filters_, kGroupPanels * width_)) * width_),
        groups_(divide_up(filters_, columns_)) {
    const ir::Value weights = node.inputs[1];
    weights_ = weights.storage().constant->derived<Buffer>(
        cat("integer Winograd ", width_, weights, weights.strides(), weights.offset()),
        [&] { return transform_weights(weights, machine); });
  }

  bool holds_input(size_t index) const override { return index == 1; }
  std::string describe(const Launch&) const override { return "integer Winograd F(2)"; }

 private:
  // Of one group at one point: its panels, each [pairs][width][2].
  int64_t matrix_elements() const { return 2 * pairs_ * columns_; }

  std::shared_ptr<Buffer> transform_weights(ir::Value weights, const Machine& machine) const {
    const Tensor source = weights.storage().constant->tensor();
    const Shape strides = ir::hints(weights.strides());
    const BlockConverter converter(weights.dtype(), DType::Int16, machine.isa);
    std::shared_ptr<Buffer> buffer =
        allocate_weights(groups_ * kPoints * matrix_elements() * sizeof(int16_t));
    machine.pool->run(groups_, [&](int64_t group, int) {
      int16_t* const matrices =
          reinterpret_cast<int16_t*>(buffer->data) + group * kPoints * matrix_elements();
      std::fill_n(matrices, kPoints * matrix_elements(), 0);
      const int64_t count = std::min(columns_, filters_ - group * columns_);
      std::vector<int16_t> taps(9 * channels_ * count);  // [3][3][channels][count]
      for (int64_t tap = 0; tap < 9; ++tap) {
        const int64_t offset = weights.offset().hint() + group * columns_ * strides[0] +
                               tap / 3 * strides[1] + tap % 3 * strides[2];
        converter(source.data + offset * converter.from_width(), {strides[3], strides[0]},
                  reinterpret_cast<std::byte*>(&taps[tap * channels_ * count]), {count, 1}, channels_, count);
      }
      const int64_t tap_pitch = channels_ * count;
      for (int64_t c = 0; c < channels_; ++c) {
        for (int64_t column = 0; column < count; ++column) {
          std::array<int, 4> lines[3];
          for (int64_t y = 0; y < 3; ++y) {
            const int16_t* line = &taps[3 * y * tap_pitch + c * count + column];
            lines[y] = transform_taps(line[0], line[tap_pitch], line[2 * tap_pitch]);
          }
          int16_t* to =
              matrices + ((column / width_ * pairs_ + c / 2) * width_ + column % width_) * 2 + c % 2;
          for (int x = 0; x < 4; ++x) {
            const std::array<int, 4> points = transform_taps(lines[0][x], lines[1][x], lines[2][x]);
            for (int y = 0; y < 4; ++y) to[(4 * y + x) * matrix_elements()] = static_cast<int16_t>(points[y]);
          }
        }
      }
    });
    return buffer;
  }

  // The input as dense int16, with the zeros that whole tiles reach.
  struct Image {
    int64_t lines;
    int64_t pixels;  // of a line
    int64_t channels;
    int16_t* data = nullptr;

    int64_t line_pitch() const { return pixels * channels; }
  };

  Image stage(const Launch& launch, Stream& stream) const {
    const Argument& x = launch.inputs[0];
    const Shape& result = launch.outputs[0].shape;
    Image image{round_up(result[1], 2) + 2, round_up(result[2], 2) + 2,
                round_up(channels_, kIntegerWinogradChannels)};
    const int64_t lines = result[0] * image.lines, pitch = image.line_pitch();
    image.data = reinterpret_cast<int16_t*>(stream.shared_scratch(lines * pitch * sizeof(int16_t)));
    const int64_t first = std::clamp<int64_t>(launch.sizes[1], 0, image.pixels);
    const int64_t count = std::clamp(launch.sizes[1] + x.shape[2], first, image.pixels) - first;
    stream.pool().split(lines, divide_up(kGrainElements, pitch), [&](int64_t begin, int64_t end, int) {
      for (int64_t line = begin; line < end; ++line) {
        int16_t* const to = image.data + line * pitch;
        std::fill_n(to, pitch, 0);
        const int64_t y = line % image.lines - launch.sizes[0];
        if (y < 0 || y >= x.shape[1] || count == 0) continue;
        const int64_t offset =
            line / image.lines * x.strides[0] + y * x.strides[1] + (first - launch.sizes[1]) * x.strides[2];
        converter_(x.data + offset * converter_.from_width(), {x.strides[2], x.strides[3]},
                   reinterpret_cast<std::byte*>(to + first * image.channels), {image.channels, 1}, count,
                   channels_);
      }
    });
    return image;
  }

  void execute(const Launch& launch, Stream& stream) const override {
    const Image image = stage(launch, stream);
    const Shape& result = launch.outputs[0].shape;
    const int64_t down = divide_up(result[1], 2), across = divide_up(result[2], 2);
    const int64_t tiles = result[0] * down * across;
    const int64_t longest = std::cmp_less_equal(weights_->bytes, kResidentBytes) ? kShortBlock : kLongBlock;
    const int64_t block = divide_up(tiles, divide_up(tiles, longest));
    // One more cache line keeps the 16 points out of one another's sets.
    const int64_t input_pitch = block * image.channels + 32, sums_pitch = block * columns_ + 16;
    const Scratch scratch = stream.thread_scratch(kAlignment + kPoints * (2 * input_pitch + 4 * sums_pitch) +
                                                  4 * block * columns_ * sizeof(int32_t));
    // Each thread notes which block's transformed input it has.
    for (int thread = 0; thread < stream.pool().threads(); ++thread) *scratch.of<int64_t>(thread) = -1;
    const Epilogue epilogue(program_, launch);

    stream.pool().run(divide_up(tiles, block) * groups_, [&](int64_t task, int thread) {
      const int64_t first = task / groups_ * block, count = std::min(block, tiles - first);
      const int64_t group = task % groups_;
      auto* const inputs = reinterpret_cast<int16_t*>(scratch.of(thread) + kAlignment);
      auto* const sums = reinterpret_cast<uint32_t*>(inputs + kPoints * input_pitch);
      auto* const pixels = reinterpret_cast<int32_t*>(sums + kPoints * sums_pitch);
      // Calls visit(place in the block, tiles, image, y, x) for each run of tiles that lie side by side.
      const auto for_each_run = [&](const auto& visit) {
        for (int64_t done = 0, run = 0; done < count; done += run) {
          const int64_t line = (first + done) / across, position = (first + done) % across;
          run = std::min(count - done, across - position);
          visit(done, run, line / down, line % down * 2, position * 2);
        }
      };
      if (std::exchange(*scratch.of<int64_t>(thread), first) != first) {
        for_each_run([&](int64_t place, int64_t run, int64_t n, int64_t y, int64_t x) {
          loops_.transform_input(image.data + (n * image.lines + y) * image.line_pitch() + x * image.channels,
                                 image.line_pitch(), image.channels, run, inputs + place * image.channels,
                                 input_pitch);
        });
      }

      Product product{.a_pitch = 2 * image.channels,
                      .b_pitch = 4 * width_,
                      .panel_pitch = 4 * width_ * pairs_,
                      .panel_vectors = product_.max_panel_vectors,
                      .c_pitch = 4 * columns_,
                      .rows = count,
                      .columns = columns_,
                      .depth = pairs_,
                      .upcoming_bytes = 4 * width_ * pairs_};
      const int16_t* matrix =
          reinterpret_cast<int16_t*>(weights_->data) + group * kPoints * matrix_elements();
      for (int point = 0; point < kPoints; ++point) {
        product.a = inputs + point * input_pitch;
        product.b = matrix;
        product.c = sums + point * sums_pitch;
        product.upcoming = matrix += matrix_elements();
        product_.multiply(product);
      }

      const int64_t column = group * columns_;
      for_each_run([&](int64_t place, int64_t run, int64_t n, int64_t y, int64_t x) {
        loops_.transform_output(sums + place * columns_, sums_pitch, columns_, run, pixels);
        for (int64_t i = 0; i < std::min<int64_t>(2, result[1] - y); ++i) {
          epilogue.store(pixels + i * 2 * run * columns_, columns_, (n * result[1] + y + i) * result[2] + x,
                         std::min(2 * run, result[2] - x), column, std::min(columns_, filters_ - column));
        }
      });
    });
  }

  const IntegerWinogradLoops& loops_;
  const ProductLoop& product_;
  BlockConverter converter_;
  CompiledProgram program_;
  int64_t filters_;
  int64_t channels_;
  int64_t pairs_;
  int64_t width_;    // of a panel
  int64_t columns_;  // of a group
  int64_t groups_;
  std::shared_ptr<Buffer> weights_;
};

bool is_quantized(ir::Value x) {
  return is_integer(x.dtype()) && (size_of(x.dtype()) == 1 || x.dtype() == DType::Int16);
}

bool suits(const ir::Node& node) {
  const auto* conv = node.as<ir::Conv>();
  const Shape ones = {1, 1};
  if (!conv || conv->groups != 1 || conv->strides != ones || conv->dilations != ones) return false;
  if (!is_quantized(node.inputs[0]) || !is_quantized(node.inputs[1])) return false;
  const std::optional<Argument> weights = static_view(node.inputs[1]);
  const Shape result = ir::hints(node.outputs[0].shape());
  return weights && weights->shape[1] == 3 && weights->shape[2] == 3 &&
         std::min(weights->shape[0], weights->shape[3]) >= kFewestChannels &&
         weights->shape[3] <= kMostChannels && result[1] * result[2] >= kFewestPixels;
}

void choose_integer_winograd(ir::Graph& graph, const Machine&) {
  graph.sweep([&](const ir::Node& node) {
    if (!suits(node)) return;
    ir::Node changed = node;
    changed.primitive = std::make_shared<IntegerWinograd>();
    graph.update(node, std::move(changed));
  });
}

const RewriteRegistration rewrite_registration(50, choose_integer_winograd);
const KernelRegistration registration(typeid(IntegerWinograd), make_kernel<IntegerWinogradKernel>);

}  // namespace
}  // namespace sardonyx::cpu
