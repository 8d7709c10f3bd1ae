#include "targets/cpu/conv/line_winograd.h"

#include <numeric>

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
constexpr int kFewestOutputs = 3;
// For WinogradGuard::check_for. With it, the worst errors that tests find are about half of the bound.
constexpr double kGain = 72;

// The taps of a piece lie `stride` apart, so that it slides over every stride-th pixel one step at a time.
struct Pieces {
  Pieces(int64_t taps, int64_t stride, int outputs)
      : piece_taps(kLinePoints + 1 - outputs),
        stride(stride),
        pieces(divide_up(taps, piece_taps * stride) * stride) {
    while (core_pieces < pieces && first_tap(core_pieces) + 2 * stride < taps) ++core_pieces;
  }

  int64_t first_tap(int64_t piece) const { return piece / stride * piece_taps * stride + piece % stride; }

  int64_t piece_taps;
  int64_t stride;
  int64_t pieces;
  int64_t core_pieces = 0;  // the first so many have the three taps that meet a core
};

// A group is the `dilation` tiles that lie between one another, and so covers consecutive outputs.
struct Layout : Pieces {
  Layout(const Geometry& geometry, int outputs)
      : Pieces(geometry.last().taps, geometry.last().stride, outputs),
        depth(geometry.outer_taps() * pieces * geometry.channels),
        group_pixels(outputs * geometry.last().dilation),
        groups_per_line(divide_up(geometry.last().positions, group_pixels)),
        groups(geometry.output_lines() * groups_per_line) {}

  int64_t weight_point_pitch(const Panels& weights) const {
    return weights.count * depth * weights.width + kSkew;
  }

  int64_t depth;
  int64_t group_pixels;
  int64_t groups_per_line;
  int64_t groups;
};

class LineWinograd {
 public:
  LineWinograd(const Geometry& geometry, int outputs, const TileCheck& check, const std::byte* zeros,
               const FactorTypes& types, const Panels& weights, const Output& output, float* transformed)
      : geometry_(geometry),
        axis_(geometry.last()),
        outputs_(outputs),
        check_(check),
        zeros_(reinterpret_cast<const float*>(zeros)),
        types_(types),
        weights_(weights),
        output_(output),
        transformed_(transformed),
        layout_(geometry, outputs),
        loops_(loops<LineWinogradLoops>(types.isa)),
        input_pitch_(round_up(layout_.depth, 2 * kSkew) + kSkew) {}

  std::vector<PixelRun> run(Stream& stream) {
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
    const Scratch scratch =
        stream.thread_scratch(floats * kFloat + (geometry_.outer_taps() + layout_.pieces) * sizeof(int64_t));

    bool* const passed =
        reinterpret_cast<bool*>(transformed_ + kLinePoints * layout_.weight_point_pitch(weights_));
    pool.run(blocks * parts, [&](int64_t task, int thread) {
      const int64_t index = task / parts, part = task % parts;
      const Block block{index * groups, std::min((index + 1) * groups, layout_.groups),
                        weights_.count * part / parts, weights_.count * (part + 1) / parts};
      float* const inputs = scratch.of<float>(thread);
      float* const sums = inputs + kLinePoints * input_point_pitch_;
      if (!transform_inputs(block, inputs + floats, inputs, part == 0 ? passed : nullptr)) return;
      multiply(block, inputs, sums);
      finish(block, sums, sums + kLinePoints * sum_point_pitch_);
    });
    std::vector<PixelRun> runs;
    for (int64_t group = 0; group < layout_.groups; ++group) {
      if (!passed[group])
        append_run(runs, {first_pixel_of(group), first_pixel_of(group + 1) - first_pixel_of(group)});
    }
    return runs;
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

  // Notes in `passed`, if that is given, which groups pass the check. Returns whether any does.
  bool transform_inputs(const Block& block, void* lists, float* row, bool* passed) const {
    auto* const piece_starts = static_cast<int64_t*>(lists);
    auto** const lines = reinterpret_cast<const std::byte**>(piece_starts + layout_.pieces);
    for (int64_t piece = 0; piece < layout_.pieces; ++piece)
      piece_starts[piece] = layout_.first_tap(piece) * axis_.dilation;
    LineInput input{.lines = reinterpret_cast<const float* const*>(lines),
                    .line_count = geometry_.outer_taps(),
                    .extent = axis_.extent,
                    .pixel_pitch = axis_.pitch,
                    .zeros = zeros_,
                    .piece_starts = piece_starts,
                    .pieces = layout_.pieces,
                    .step = axis_.stride * axis_.dilation,
                    .channels = geometry_.channels,
                    .point_pitch = input_point_pitch_,
                    .core_pieces = layout_.core_pieces,
                    .check = check_};
    bool any_passes = false;
    for (int64_t group = block.first_group; group < block.end_group; ++group) {
      const int64_t position = position_of(group);
      if (position == 0 || group == block.first_group)
        geometry_.find_lines(group / layout_.groups_per_line, kFloat, lines);
      bool passes = true;
      for (int64_t phase = 0; phase < axis_.dilation; ++phase, row += input_pitch_) {
        const int pixels = pixels_of(position + phase);
        for (int i = 0; i < std::ssize(input.cores); ++i) input.cores[i] = core_start(i, std::max(pixels, 1));
        input.points = row;
        input.origin = (position + phase) * axis_.stride - axis_.pad;
        passes &= loops_.transform_input(input) || pixels == 0;
      }
      if (passed) passed[group] = passes;
      any_passes |= passes;
    }
    return any_passes;
  }

  // The outputs that exist, of the tile that starts at this position.
  int pixels_of(int64_t position) const {
    const int64_t left = std::max<int64_t>(axis_.positions - position, 0);
    return left >= layout_.group_pixels ? outputs_ : static_cast<int>(divide_up(left, axis_.dilation));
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

  void finish(const Block& block, const float* sums, float* results) const {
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
    for (int64_t group = block.first_group; group < block.end_group; ++group) {
      const int64_t pixel = first_pixel_of(group), position = position_of(group);
      for (int64_t phase = 0; phase < axis_.dilation; ++phase) {
        tile.pixels = pixels_of(position + phase);
        if (tile.pixels > 0) {
          tile.output = start + (pixel + phase - first) * pitch;
          tile.finish = output_.finish_at(pixel + phase, column);
          for (int i = 0; i < tile.finish.addend_count; ++i) tile.finish.addends[i].pitch *= axis_.dilation;
          loops_.transform_output(tile);
        }
        tile.sums += (block.end_panel - block.first_panel) * weights_.width;
      }
    }
    output_.store(start, pitch, first, first_pixel_of(block.end_group) - first, column, columns);
  }

  const Geometry& geometry_;
  const SlidingAxis axis_;
  const int outputs_;
  const TileCheck check_;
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

LineChecks line_winograd_checks(const WinogradGuard& guard, int64_t lines, int64_t taps, int64_t stride,
                                int64_t channels) {
  LineChecks checks;
  for (int outputs = kFewestOutputs; outputs <= kMostLineOutputs; ++outputs) {
    const Pieces cut(taps, stride, outputs);
    CoreTaps cores[2];
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t piece = 0; piece < cut.core_pieces; ++piece) {
        const int64_t first = line * taps + cut.first_tap(piece);
        cores[0].insert(cores[0].end(), {first, first + stride});
        cores[1].insert(cores[1].end(), {first + stride, first + 2 * stride});
      }
    }
    checks[outputs] = guard.check_for(cores, lines * cut.pieces * channels, kGain);
  }
  return checks;
}

int line_winograd_outputs(const Geometry& geometry, const FactorTypes& types, const LineChecks& checks) {
  const SlidingAxis& axis = geometry.last();
  if (geometry.filters < kFewestFilters) return 0;
  if (axis.taps <= axis.stride || axis.dilation > kFewestBlockTiles) return 0;

  // In multiply-adds. Making or using one point costs about as much as these many.
  constexpr double kPiecePoint = 32, kInputPoint = 10, kOutputPoint = 12, kWeightPoint = 12,
                   kSlowerProduct = 1.1;
  const auto filters = static_cast<double>(round_up(geometry.filters, types.loop->lanes));
  const auto channels = static_cast<double>(round_up(geometry.channels, kShortestTransform));
  double least = static_cast<double>(geometry.output_lines() * axis.positions) *
                 static_cast<double>(geometry.outer_taps() * axis.taps * geometry.channels) * filters;
  int best = 0;
  for (int outputs = kFewestOutputs; outputs <= kMostLineOutputs; ++outputs) {
    if (!checks[outputs]) continue;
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
  const Layout layout(geometry, outputs);
  return kLinePoints * layout.weight_point_pitch(weights) * kFloat + round_up(layout.groups, kAlignment);
}

std::vector<PixelRun> convolve_line_winograd(const Geometry& geometry, int outputs, const TileCheck& check,
                                             const std::byte* zeros, const FactorTypes& types,
                                             const Panels& weights, const Output& output, std::byte* shared,
                                             Stream& stream) {
  return LineWinograd(geometry, outputs, check, zeros, types, weights, output,
                      reinterpret_cast<float*>(shared))
      .run(stream);
}

}  // namespace sardonyx::cpu
