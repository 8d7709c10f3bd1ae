// Winograd's forms along the last axis alone, for any rank, length of kernel, stride and dilation. A line of
// the kernel is cut into pieces; the pieces and the other axes' taps are more depth.
#include "targets/cpu/conv/isa/line_winograd.h"

#include <cmath>

#include "core/error.h"
#include "targets/cpu/conv/winograd.h"
#include "targets/cpu/conv/winograd_guard.h"

namespace sardonyx::cpu {
namespace {

// For WinogradGuard::check_for. With it, the worst errors that tests find are about half of the bound.
constexpr double kLineGain = 72;
constexpr int kFewestLineOutputs = 3;
// With fewer filters or tiles the transforms cost more than they save.
constexpr int64_t kFewestLineFilters = 16, kFewestLineTiles = 32;
// A block must hold a group.
constexpr int64_t kLargestDilation = 4 * kRowMultiple;
// The transformed weights must stay in the last-level cache. This changes results, so it is no machine's own.
constexpr double kMostLineWeightBytes = 12 << 20;

// The taps of a piece lie `stride` apart, so that it slides over every stride-th pixel one step at a time. A
// group is the `dilation` tiles that lie between one another, and so covers consecutive outputs.
class LineForm final : public WinogradForm {
 public:
  LineForm(const GemmTypes& types, const Panels& weights, int64_t lines, int64_t taps, int64_t stride,
           int64_t channels, int outputs)
      : WinogradForm(types, weights),
        lines_(lines),
        taps_(taps),
        stride_(stride),
        channels_(channels),
        outputs_(outputs),
        piece_taps_(kLinePoints + 1 - outputs),
        loops_(loops<LineWinogradLoops>(types.isa)) {
    for (int64_t first = 0; first < taps; first += piece_taps_ * stride) {
      for (int64_t tap = first; tap < first + stride; ++tap) first_taps_.push_back(tap);
    }
    core_pieces_ = std::ranges::lower_bound(first_taps_, taps - 2 * stride) - first_taps_.begin();
    points = kLinePoints;
    depth = lines * std::ssize(first_taps_) * channels;
    span = weights.count;

    // A piece's value at each point, over the product of that point's distances to the others.
    constexpr double kPoints[] = {0, 1, -1, 0.5, -0.5, 2, -2};
    for (int point = 0; point + 1 < kLinePoints; ++point) {
      double entry = 1;
      for (const double other : kPoints) entry /= other == kPoints[point] ? 1 : kPoints[point] - other;
      for (int tap = 0; tap < piece_taps_; ++tap, entry *= kPoints[point])
        matrix_[point][tap] = static_cast<float>(entry);
    }
    matrix_[kLinePoints - 1][piece_taps_ - 1] = 1;
  }

  std::optional<TileCheck> check_by(const WinogradGuard& guard) const {
    CoreTaps cores[2];
    for (int64_t line = 0; line < lines_; ++line) {
      for (int64_t piece = 0; piece < core_pieces_; ++piece) {
        const int64_t first = line * taps_ + first_taps_[piece];
        cores[0].insert(cores[0].end(), {first, first + stride_});
        cores[1].insert(cores[1].end(), {first + stride_, first + 2 * stride_});
      }
    }
    return guard.check_for(cores, depth, kLineGain);
  }

  std::string name() const override { return cat("Winograd F(", outputs_, ") along lines"); }

  double cost(const Geometry& geometry) const override {
    const SlidingAxis& axis = geometry.last();
    if (axis.taps != taps_ || axis.dilation > kLargestDilation || geometry.filters < kFewestLineFilters)
      return INFINITY;
    const auto tiles = static_cast<double>(tiles_of(geometry).groups * axis.dilation);
    const auto filters = static_cast<double>(round_up(geometry.filters, types.loop->lanes));
    const double matrix = static_cast<double>(depth) * filters;
    if (tiles < kFewestLineTiles || kLinePoints * matrix * sizeof(float) > kMostLineWeightBytes)
      return INFINITY;
    // Making or using one point costs about as much as these many. A piece's addresses take as long in any
    // instruction set, so theirs is in vectors.
    constexpr double kPiecePoint = 4, kInputPoint = 10, kOutputPoint = 12, kWeightPoint = 12,
                     kSlowerProduct = 1.1;
    const double piece = kPiecePoint * types.loop->lanes +
                         static_cast<double>(round_up(channels_, types.loop->lanes)) * kInputPoint;
    return kLinePoints *
           (tiles * (static_cast<double>(lines_ * std::ssize(first_taps_)) * piece + filters * kOutputPoint) +
            (tiles * kSlowerProduct + kWeightPoint) * matrix);
  }

  Tiles tiles_of(const Geometry& geometry) const override {
    const int64_t dilation = geometry.last().dilation;
    return {geometry.output_lines() * groups_per_line(geometry), dilation, outputs_ * dilation};
  }

  void transform_weights(int64_t panel, int64_t, int64_t, int, const PointMatrices& to) const override {
    GemmCall call{.a = matrix_,
                  .a_pitch = sizeof matrix_[0],
                  .c = to.data,
                  .c_pitch = to.point_pitch * types.width,
                  .rows = kLinePoints,
                  .columns = channels_ * weights.width};
    for (int64_t line = 0; line < lines_; ++line) {
      for (const int64_t tap : first_taps_) {
        weights.aim(call, 0, panel * weights.width, (line * taps_ + tap) * channels_);
        call.b_pitch = stride_ * weights.segment_bytes;
        call.panel_pitch = weights.step_bytes;
        call.depth = std::clamp<int64_t>(divide_up(taps_ - tap, stride_), 0, piece_taps_);
        weights.loop->multiply(call);
        call.c = static_cast<float*>(call.c) + call.columns;
      }
    }
  }

  void transform_inputs(const Geometry& geometry, int64_t first, int64_t end, const std::byte* zeros,
                        const std::byte** lines, const PointMatrices& to, bool* passed) const override {
    const SlidingAxis& axis = geometry.last();
    LineInput input{.lines = reinterpret_cast<const float* const*>(lines),
                    .line_count = lines_,
                    .extent = axis.extent,
                    .pixel_pitch = axis.pitch,
                    .zeros = reinterpret_cast<const float*>(zeros),
                    .first_taps = first_taps_.data(),
                    .pieces = std::ssize(first_taps_),
                    .stride = stride_,
                    .dilation = axis.dilation,
                    .channels = channels_,
                    .points = to.data,
                    .point_pitch = to.point_pitch,
                    .core_pieces = core_pieces_,
                    .check = check};
    for_each_group(geometry, first, end, [&](int64_t line, int64_t position) {
      if (position == 0 || input.points == to.data) geometry.find_lines(line, sizeof(float), lines);
      bool passes = true;
      for (int64_t phase = 0; phase < axis.dilation; ++phase, input.points += to.row_pitch) {
        const int pixels = pixels_of(axis, position + phase);
        for (int i = 0; i < std::ssize(input.cores); ++i) input.cores[i] = core_start(i, std::max(pixels, 1));
        input.origin = (position + phase) * stride_ - axis.pad;
        passes &= loops_.transform_input(input) || pixels == 0;
      }
      *passed++ = passes;
    });
  }

  void transform_outputs(const Geometry& geometry, int64_t first, int64_t end, const PointMatrices& sums,
                         int64_t column, int64_t columns, const Epilogue& epilogue,
                         float* buffer) const override {
    const SlidingAxis& axis = geometry.last();
    const int64_t first_pixel = first_pixel_of(geometry, first),
                  pixels = first_pixel_of(geometry, end) - first_pixel;
    const Epilogue::Sums results = epilogue.sums_at(first_pixel, column, buffer, columns);
    const int64_t pitch = results.pitch / types.width;
    LineOutput tile{.sums = sums.data,
                    .point_pitch = sums.point_pitch,
                    .columns = columns,
                    .outputs = outputs_,
                    .pixel_pitch = pitch * axis.dilation};
    for_each_group(geometry, first, end, [&](int64_t line, int64_t position) {
      // The same part of the next block, which is mostly this thread's too.
      epilogue.prefetch(line * axis.positions + position + pixels, outputs_ * axis.dilation, column, columns);
      for (int64_t phase = 0; phase < axis.dilation; ++phase, tile.sums += sums.row_pitch) {
        const int64_t pixel = line * axis.positions + position + phase;
        if ((tile.pixels = pixels_of(axis, position + phase)) == 0) continue;
        tile.output = results.floats() + (pixel - first_pixel) * pitch;
        tile.epilogue = epilogue.tile_epilogue(pixel, column, axis.dilation);
        loops_.transform_output(tile);
      }
    });
    epilogue.store(results, first_pixel, pixels, column, columns);
  }

  void for_each_failed(const Geometry& geometry, const bool* passed,
                       const std::function<void(RowRun)>& visit) const override {
    for (int64_t group = 0, groups = tiles_of(geometry).groups; group < groups; ++group) {
      if (passed[group]) continue;
      const int64_t first = first_pixel_of(geometry, group);
      visit({first, first_pixel_of(geometry, group + 1) - first});
    }
  }

 private:
  int64_t groups_per_line(const Geometry& geometry) const {
    return divide_up(geometry.last().positions, outputs_ * geometry.last().dilation);
  }
  int64_t first_pixel_of(const Geometry& geometry, int64_t group) const {
    const int64_t per_line = groups_per_line(geometry);
    return group / per_line * geometry.last().positions +
           group % per_line * outputs_ * geometry.last().dilation;
  }

  // Calls visit(output line, position of the group's first output).
  template <class Visit>
  void for_each_group(const Geometry& geometry, int64_t first, int64_t end, const Visit& visit) const {
    const int64_t per_line = groups_per_line(geometry), pixels = outputs_ * geometry.last().dilation;
    for (int64_t line = first / per_line, index = first % per_line; first < end; ++first) {
      visit(line, index * pixels);
      if (++index < per_line) continue;
      index = 0;
      ++line;
    }
  }

  // The outputs that exist, of the tile that starts at this position.
  int pixels_of(const SlidingAxis& axis, int64_t position) const {
    const int64_t left = std::max<int64_t>(axis.positions - position, 0);
    return left >= outputs_ * axis.dilation ? outputs_ : static_cast<int>(divide_up(left, axis.dilation));
  }

  int64_t lines_, taps_, stride_, channels_;
  int outputs_;
  int64_t piece_taps_;
  std::vector<int64_t> first_taps_;  // of each piece
  int64_t core_pieces_;              // the first so many have the three taps that meet a core
  float matrix_[kLinePoints][kLinePoints] = {};
  const LineWinogradLoops& loops_;
};

}  // namespace

void add_line_forms(WinogradForms& forms, const GemmTypes& types, const Panels& weights, int64_t lines,
                    int64_t taps, int64_t stride, int64_t channels, const WinogradGuard& guard) {
  for (int outputs = kFewestLineOutputs; outputs <= kMostLineOutputs; ++outputs) {
    auto form = std::make_unique<LineForm>(types, weights, lines, taps, stride, channels, outputs);
    if (const std::optional<TileCheck> check = form->check_by(guard))
      forms.emplace_back(std::move(form))->check = *check;
  }
}

}  // namespace sardonyx::cpu
