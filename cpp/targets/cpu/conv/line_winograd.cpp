#include "targets/cpu/conv/line_winograd.h"

#include <atomic>
#include <numeric>

#include "targets/cpu/isa/line_winograd.h"

namespace sardonyx::cpu {
namespace {

constexpr int64_t kFloat = sizeof(float);
// Keeps arrays that are walked together out of each other's cache sets.
constexpr int64_t kSkew = kAlignment / kFloat;
// With fewer filters or tiles the transforms cost more than they save.
constexpr int64_t kFewestFilters = 16;
constexpr int64_t kFewestTiles = 32;
// Fewer channels are transformed no sooner.
constexpr int64_t kShortestTransform = 8;
// The transformed weights must stay in the last-level cache.
constexpr double kMostWeightBytes = 12 << 20;
// A block's points should stay in L2, but it must be tall enough to repay reading the weights.
constexpr int64_t kBlockBytes = 192 << 10;
constexpr int64_t kFewestBlockTiles = 4 * kRowMultiple;
constexpr int64_t kFewBlocks = 3;  // for each thread

// A group is the `dilation` tiles that lie between one another, and so covers consecutive outputs. The taps
// of a piece lie `stride` apart, so that it slides over every stride-th pixel one step at a time.
struct Layout {
  Layout(const Geometry& geometry, int outputs)
      : piece_taps(kLinePoints + 1 - outputs),
        stride(geometry.last().stride),
        pieces(divide_up(geometry.last().taps, piece_taps * stride) * stride),
        depth(geometry.outer_taps() * pieces * geometry.channels),
        group_pixels(outputs * geometry.last().dilation),
        groups_per_line(divide_up(geometry.last().positions, group_pixels)),
        groups(geometry.output_lines() * groups_per_line) {}

  int64_t weight_point_pitch(const Panels& weights) const {
    return weights.count * depth * weights.width + kSkew;
  }

  int64_t first_tap(int64_t piece) const { return piece / stride * piece_taps * stride + piece % stride; }

  int64_t piece_taps;
  int64_t stride;
  int64_t pieces;
  int64_t depth;
  int64_t group_pixels;
  int64_t groups_per_line;
  int64_t groups;
};

class LineWinograd {
 public:
  LineWinograd(const Geometry& geometry, int outputs, const std::byte* zeros, const FactorTypes& types,
               const Panels& weights, const Output& output, float* transformed)
      : geometry_(geometry),
        axis_(geometry.last()),
        outputs_(outputs),
        zeros_(reinterpret_cast<const float*>(zeros)),
        types_(types),
        weights_(weights),
        output_(output),
        transformed_(transformed),
        layout_(geometry, outputs),
        loops_(loops<LineWinogradLoops>(types.isa)),
        input_pitch_(round_up(layout_.depth, 2 * kSkew) + kSkew) {}

  bool run(Stream& stream) {
    ThreadPool& pool = stream.pool();
    transform_weights(pool);

    const int64_t padded_filters = weights_.count * weights_.width;
    const int64_t fitting = kBlockBytes / (kLinePoints * (input_pitch_ + padded_filters) * kFloat);
    const int64_t most_groups =
        divide_up(std::max(round_down(fitting, kRowMultiple), kFewestBlockTiles), axis_.dilation);
    int64_t blocks = divide_up(layout_.groups, most_groups);
    if (2 * blocks >= pool.threads()) blocks = std::min(round_up(blocks, pool.threads()), layout_.groups);
    int64_t groups = divide_up(layout_.groups, blocks);
    // Whole register tiles matter more than even blocks, once there are many.
    if (blocks > kFewBlocks * pool.threads())
      groups = round_up(groups, kRowMultiple / std::gcd(kRowMultiple, axis_.dilation));
    blocks = divide_up(layout_.groups, groups);
    const int64_t parts = std::min(divide_up(pool.threads(), blocks), weights_.count);

    const int64_t tiles = groups * axis_.dilation;
    input_point_pitch_ = tiles * input_pitch_ + kSkew;
    sum_point_pitch_ = round_up(tiles * padded_filters, 2 * kSkew) + kSkew;
    const int64_t results =
        output_.is_direct() ? 0 : round_up(groups * layout_.group_pixels * geometry_.filters, kSkew);
    const int64_t floats = kLinePoints * (input_point_pitch_ + sum_point_pitch_) + results;
    const Scratch scratch = stream.thread_scratch(floats * kFloat + geometry_.outer_taps() * sizeof(void*));

    std::atomic<bool> finite = true;
    pool.run(blocks * parts, [&](int64_t task, int thread) {
      const int64_t index = task / parts, part = task % parts;
      const Block block{index * groups, std::min((index + 1) * groups, layout_.groups),
                        weights_.count * part / parts, weights_.count * (part + 1) / parts};
      float* const inputs = scratch.of<float>(thread);
      float* const sums = inputs + kLinePoints * input_point_pitch_;
      transform_inputs(block, reinterpret_cast<const std::byte**>(inputs + floats), inputs);
      multiply(block, inputs, sums);
      if (!finish(block, sums, sums + kLinePoints * sum_point_pitch_)) finite = false;
    });
    return finite;
  }

 private:
  struct Block {
    int64_t first_group, end_group, first_panel, end_panel;
  };

  // A piece's value at each point, over the product of that point's distances to the others.
  void transform_weights(ThreadPool& pool) const {
    constexpr double kPoints[] = {0, 1, -1, 0.5, -0.5, 2, -2};
    float matrix[kLinePoints][kLinePoints] = {};
    for (int point = 0; point + 1 < kLinePoints; ++point) {
      double entry = 1;
      for (const double other : kPoints) entry /= other == kPoints[point] ? 1 : kPoints[point] - other;
      for (int tap = 0; tap < layout_.piece_taps; ++tap, entry *= kPoints[point])
        matrix[point][tap] = static_cast<float>(entry);
    }
    matrix[kLinePoints - 1][layout_.piece_taps - 1] = 1;

    const int64_t segments = geometry_.outer_taps() * layout_.pieces;
    const int64_t elements = geometry_.channels * weights_.width;
    pool.run(weights_.count * segments, [&](int64_t task, int) {
      const int64_t segment = task % segments, tap = layout_.first_tap(segment % layout_.pieces);
      types_.packed_loop->multiply(
          {.a = matrix,
           .a_pitch = sizeof matrix[0],
           .b = weights_.at(0, task / segments) +
                (segment / layout_.pieces * axis_.taps + tap) * weights_.segment_bytes,
           .b_pitch = axis_.stride * weights_.segment_bytes,
           .panel_pitch = weights_.step_bytes,
           .panel_vectors = panel_vectors(),
           .c = transformed_ + task * elements,
           .c_pitch = layout_.weight_point_pitch(weights_) * kFloat,
           .rows = kLinePoints,
           .columns = elements,
           .depth = std::min(layout_.piece_taps, divide_up(axis_.taps - tap, axis_.stride))});
    });
  }

  int panel_vectors() const { return static_cast<int>(weights_.width / types_.loop->lanes); }
  int64_t position_of(int64_t group) const { return group % layout_.groups_per_line * layout_.group_pixels; }
  int64_t first_pixel_of(int64_t group) const {
    return group / layout_.groups_per_line * axis_.positions + position_of(group);
  }

  void transform_inputs(const Block& block, const std::byte** lines, float* row) const {
    const int64_t outer_taps = geometry_.outer_taps();
    LineInput input{.channels = geometry_.channels, .point_pitch = input_point_pitch_};
    for (int64_t group = block.first_group; group < block.end_group; ++group) {
      const int64_t position = position_of(group);
      if (position == 0 || group == block.first_group)
        geometry_.find_lines(group / layout_.groups_per_line, kFloat, lines);
      for (int64_t phase = 0; phase < axis_.dilation; ++phase, row += input_pitch_) {
        input.points = row;
        const int64_t origin = (position + phase) * axis_.stride - axis_.pad;
        for (int64_t outer = 0; outer < outer_taps; ++outer) {
          transform_line(reinterpret_cast<const float*>(lines[outer]), origin, input);
        }
      }
    }
  }

  // Each piece of one tile, from a line that is null in the padding.
  void transform_line(const float* line, int64_t origin, LineInput& input) const {
    const auto extent = static_cast<uint64_t>(line ? axis_.extent : 0);
    const int64_t stride = axis_.stride, step = stride * axis_.dilation, pitch = axis_.pitch;
    for (int64_t first = 0; first < axis_.taps; first += layout_.piece_taps * stride) {
      for (int64_t tap = first; tap < first + stride; ++tap, input.points += input.channels) {
        int64_t x = origin + tap * axis_.dilation;
#pragma GCC unroll 8
        for (const float*& pixel : input.pixels) {
          pixel = static_cast<uint64_t>(x) < extent ? line + x * pitch : zeros_;
          x += step;
        }
        loops_.transform_input(input);
      }
    }
  }

  void multiply(const Block& block, const float* inputs, float* sums) const {
    const int64_t columns = (block.end_panel - block.first_panel) * weights_.width;
    const int64_t panel_floats = layout_.depth * weights_.width;
    for (int point = 0; point < kLinePoints; ++point) {
      const float* panels =
          transformed_ + point * layout_.weight_point_pitch(weights_) + block.first_panel * panel_floats;
      types_.loop->multiply({.a = inputs + point * input_point_pitch_,
                             .a_pitch = input_pitch_ * kFloat,
                             .b = panels,
                             .b_pitch = weights_.width * kFloat,
                             .panel_pitch = panel_floats * kFloat,
                             .panel_vectors = panel_vectors(),
                             .c = sums + point * sum_point_pitch_,
                             .c_pitch = columns * kFloat,
                             .rows = (block.end_group - block.first_group) * axis_.dilation,
                             .columns = round_up(columns_in(block), types_.loop->lanes),
                             .depth = layout_.depth,
                             .upcoming = panels + panel_floats,
                             .upcoming_bytes = panel_floats * kFloat,
                             .footprint = footprint_of(block, point)});
    }
  }

  // The block's outputs and the next block's inputs. Each point fetches one pixel for each tile.
  Footprint footprint_of(const Block& block, int point) const {
    if (point >= outputs_) return {};
    const int64_t column = block.first_panel * weights_.width;
    Footprint footprint = output_.footprint_at(first_pixel_of(block.first_group) + point, column);
    if (geometry_.rank == 1 && geometry_.images == 1 && axis_.stride == 1 &&
        footprint.count < Footprint::kMaxArrays) {
      const int64_t next = first_pixel_of(block.end_group) + (axis_.taps - 1) * axis_.dilation - axis_.pad;
      footprint.arrays[footprint.count++] = {geometry_.data + (next + point) * axis_.pitch * kFloat,
                                             axis_.pitch * kFloat, kFloat};
    }
    for (int i = 0; i < footprint.count; ++i) footprint.arrays[i].pitch *= outputs_;
    return footprint;
  }

  int64_t columns_in(const Block& block) const {
    return std::min(block.end_panel * weights_.width, geometry_.filters) - block.first_panel * weights_.width;
  }

  bool finish(const Block& block, const float* sums, float* results) const {
    const int64_t column = block.first_panel * weights_.width, columns = columns_in(block);
    const int64_t first = first_pixel_of(block.first_group);
    const bool direct = output_.is_direct();
    float* const start = direct ? reinterpret_cast<float*>(output_.place(first, column)) : results;
    const int64_t pitch = direct ? output_.pitch() / kFloat : columns;
    LineOutput tile{.sums = sums,
                    .point_pitch = sum_point_pitch_,
                    .columns = columns,
                    .outputs = outputs_,
                    .pixel_pitch = pitch * axis_.dilation};
    bool finite = true;
    for (int64_t group = block.first_group; group < block.end_group; ++group) {
      const int64_t pixel = first_pixel_of(group), left = axis_.positions - position_of(group);
      for (int64_t phase = 0; phase < axis_.dilation; ++phase) {
        if (phase < left) {
          tile.pixels = left >= layout_.group_pixels
                            ? outputs_
                            : static_cast<int>(divide_up(left - phase, axis_.dilation));
          tile.output = start + (pixel + phase - first) * pitch;
          tile.finish = output_.finish_at(pixel + phase, column);
          for (int i = 0; i < tile.finish.addend_count; ++i) tile.finish.addends[i].pitch *= axis_.dilation;
          finite &= loops_.transform_output(tile);
        }
        tile.sums += (block.end_panel - block.first_panel) * weights_.width;
      }
    }
    output_.store(start, pitch, first, first_pixel_of(block.end_group) - first, column, columns);
    return finite;
  }

  const Geometry& geometry_;
  const SlidingAxis axis_;
  const int outputs_;
  const float* const zeros_;
  const FactorTypes& types_;
  const Panels& weights_;
  const Output& output_;
  float* const transformed_;  // the weights: [point][panel][depth][column]
  const Layout layout_;
  const LineWinogradLoops& loops_;
  const int64_t input_pitch_;  // from tile to tile, with room for a last whole vector
  int64_t input_point_pitch_ = 0;
  int64_t sum_point_pitch_ = 0;
};

}  // namespace

int line_winograd_outputs(const Geometry& geometry, const FactorTypes& types) {
  const SlidingAxis& axis = geometry.last();
  if (types.arithmetic != Arithmetic::Float32 || !types.packed_loop->multiply) return 0;
  if (geometry.groups != 1 || geometry.filters < kFewestFilters) return 0;
  if (axis.taps <= axis.stride || axis.dilation > kFewestBlockTiles) return 0;

  // In multiply-adds. Making or using one point costs about as much as these many.
  constexpr double kPiecePoint = 32, kInputPoint = 10, kOutputPoint = 12, kWeightPoint = 12,
                   kSlowerProduct = 1.1;
  const auto filters = static_cast<double>(round_up(geometry.filters, types.loop->lanes));
  const auto channels = static_cast<double>(round_up(geometry.channels, kShortestTransform));
  double least = static_cast<double>(geometry.output_lines() * axis.positions) *
                 static_cast<double>(geometry.outer_taps() * axis.taps * geometry.channels) * filters;
  int best = 0;
  for (int outputs = 3; outputs <= kMostLineOutputs; ++outputs) {
    const Layout layout(geometry, outputs);
    const auto tiles = static_cast<double>(layout.groups * axis.dilation);
    const auto depth = static_cast<double>(layout.depth);
    if (tiles < kFewestTiles || kLinePoints * depth * filters * kFloat > kMostWeightBytes) continue;
    const auto pieces = static_cast<double>(geometry.outer_taps() * layout.pieces);
    const double cost =
        kLinePoints * (tiles * (pieces * (kPiecePoint + channels * kInputPoint) + filters * kOutputPoint) +
                       (tiles * kSlowerProduct + kWeightPoint) * depth * filters);
    if (cost >= least) continue;
    least = cost;
    best = outputs;
  }
  return best;
}

size_t line_winograd_shared_bytes(const Geometry& geometry, int outputs, const Panels& weights) {
  return kLinePoints * Layout(geometry, outputs).weight_point_pitch(weights) * kFloat;
}

bool convolve_line_winograd(const Geometry& geometry, int outputs, const std::byte* zeros,
                            const FactorTypes& types, const Panels& weights, const Output& output,
                            std::byte* shared, Stream& stream) {
  return LineWinograd(geometry, outputs, zeros, types, weights, output, reinterpret_cast<float*>(shared))
      .run(stream);
}

}  // namespace sardonyx::cpu
