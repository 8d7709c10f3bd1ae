// Winograd's forms for 3x3 kernels. Each tile is a group of its own.
#include "targets/cpu/conv/isa/square_winograd.h"

#include <cmath>

#include "core/error.h"
#include "targets/cpu/conv/winograd.h"
#include "targets/cpu/conv/winograd_guard.h"

namespace sardonyx::cpu {
namespace {

// For WinogradGuard::check_for. With it, the worst errors that tests find are under half of the bound.
constexpr double kSquareGain = 48;
// With fewer channels the transforms cost more than they save.
constexpr int64_t kFewestSquareChannels = 8;
// Integer sums have long epilogues, which are quicker on long rows.
constexpr int64_t kIntegerSpan = 4;

class SquareForm final : public WinogradForm {
 public:
  SquareForm(const GemmTypes& types, const Panels& weights, int64_t channels, int tile)
      : WinogradForm(types, weights),
        tile_(tile),
        side_(tile + 2),
        loops_(loops<SquareWinogradLoops>(types.isa).forms[is_integer(types.sum)][tile == 4]) {
    points = side_ * side_;
    parts = side_ / 2;
    depth = types.steps(channels);
    has_chunks = true;
    if (is_integer(types.sum)) span = kIntegerSpan;
    if (!is_integer(types.sum)) batch = side_;
  }

  std::string name() const override {
    return cat(is_integer(types.sum) ? "integer " : "", "Winograd F(", tile_, ")");
  }

  double cost(const Geometry& geometry) const override {
    if (geometry.rank != 2) return INFINITY;
    for (const SlidingAxis& axis : {geometry.axes[0], geometry.axes[1]}) {
      if (axis.taps != 3 || axis.stride != 1 || axis.dilation != 1) return INFINITY;
    }
    // Making or using one point costs about as much as these many.
    constexpr double kInputPoint = 7, kOutputPoint = 6, kWeightPoint = 4, kSlowerProduct = 1.1;
    const auto channels = static_cast<double>(depth), tiles = static_cast<double>(tiles_of(geometry).groups);
    const auto filters = static_cast<double>(round_up(geometry.filters, types.loop->lanes));
    return points *
           (tiles * (std::max<double>(channels, types.loop->lanes) * kInputPoint + filters * kOutputPoint) +
            (tiles * kSlowerProduct + kWeightPoint) * channels * filters);
  }

  Tiles tiles_of(const Geometry& geometry) const override {
    return {geometry.images * count_along(geometry, 0) * count_along(geometry, 1), 1, tile_ * tile_};
  }

  void transform_weights(int64_t panel, int64_t first_step, int64_t steps, int part,
                         const PointMatrices& to) const override {
    const int type = types.packed == types.operand ? 0 : types.packed == DType::Float16 ? 2 : 1;
    loops_.transform_weights[type]({weights.at(0, panel) + first_step * weights.step_bytes,
                                    weights.segment_bytes, steps * weights.width / types.loop->lanes, part,
                                    to.data, to.point_pitch});
  }

  void transform_inputs(const Geometry& geometry, int64_t first, int64_t end, const std::byte* zeros,
                        const std::byte**, const PointMatrices& to, bool* passed) const override {
    SquareInput input{{}, depth, to.data, to.chunk, to.chunk_pitch, to.point_pitch, {}, {}, check};
    const SlidingAxis& axis = geometry.last();
    const int64_t last_inside = std::min(axis.extent + axis.pad - side_, axis.positions - tile_);
    const int64_t step = tile_ * axis.pitch / types.kr;
    for_each_run(geometry, first, end, [&](Place place, int64_t count) {
      for (bool was_inside = false; count > 0; --count, place.x += tile_, input.points += to.row_pitch) {
        if (was_inside && place.x <= last_inside) {
          for (int i = 0; i < points; ++i) input.pixels[i] += step;
        } else {
          was_inside = find_pixels(geometry, place, reinterpret_cast<const float*>(zeros), input);
        }
        *passed++ = loops_.transform_input(input);
      }
    });
  }

  void transform_outputs(const Geometry& geometry, int64_t first, int64_t end, const PointMatrices& sums,
                         int64_t column, int64_t columns, const Epilogue& epilogue,
                         float* buffer) const override {
    const int64_t height = geometry.axes[0].positions, width = geometry.axes[1].positions;
    const TileEpilogue in_registers = epilogue.tile_epilogue(0, column);
    SquareOutput tile{.sums = sums.data,
                      .point_pitch = sums.point_pitch,
                      .columns = columns,
                      .epilogue = &in_registers,
                      .pixels_per_row = width};
    for_each_run(geometry, first, end, [&](Place start, int64_t count) {
      const int64_t pixels = std::min(width - start.x, count * tile_);
      const int64_t first_pixel = (start.image * height + start.y) * width + start.x;
      const Epilogue::Sums results = epilogue.sums_at(first_pixel, column, buffer, columns);
      tile.rows = static_cast<int>(std::min<int64_t>(tile_, height - start.y));
      tile.pixel_pitch = results.pitch / types.width;
      tile.row_pitch = (epilogue.is_direct() ? width : pixels) * tile.pixel_pitch;
      for (int64_t x = 0; x < pixels; x += tile_, tile.sums += sums.row_pitch) {
        tile.output = results.floats() + x * tile.pixel_pitch;
        tile.pixels = static_cast<int>(std::min<int64_t>(tile_, pixels - x));
        tile.first_pixel = first_pixel + x;
        loops_.transform_output(tile);
      }
      // Whole lines are consecutive in the output.
      const int lines = pixels == width ? tile.rows : 1;
      for (int y = 0; y < tile.rows && !epilogue.is_direct(); y += lines) {
        epilogue.store({results.data + y * pixels * results.pitch, results.pitch}, first_pixel + y * width,
                       lines * pixels, column, columns);
      }
    });
  }

  void for_each_failed(const Geometry& geometry, const bool* passed,
                       const std::function<void(RowRun)>& visit) const override {
    const int64_t height = geometry.axes[0].positions, width = geometry.axes[1].positions;
    for_each_run(geometry, 0, tiles_of(geometry).groups, [&](Place place, int64_t count) {
      for (int64_t y = place.y; y < std::min(place.y + tile_, height); ++y) {
        for (int64_t i = 0, x = 0; i < count; ++i, x += tile_) {
          if (!passed[i])
            visit({(place.image * height + y) * width + x, std::min<int64_t>(tile_, width - x)});
        }
      }
      passed += count;
    });
  }

 private:
  // Of a tile's first output.
  struct Place {
    int64_t image, y, x;
  };

  int64_t count_along(const Geometry& geometry, int axis) const {
    return divide_up(geometry.axes[axis].positions, tile_);
  }

  // Calls visit(place, count) for each run of tiles that lie side by side.
  template <class Visit>
  void for_each_run(const Geometry& geometry, int64_t first, int64_t end, const Visit& visit) const {
    const int64_t down = count_along(geometry, 0), across = count_along(geometry, 1);
    for (int64_t count = 0; first < end; first += count) {
      const int64_t line = first / across, position = first % across;
      count = std::min(end - first, across - position);
      visit(Place{line / down, line % down * tile_, position * tile_}, count);
    }
  }

  // Points `input` at the pixels that a tile's outputs read, and at zeros for the others. True if there are
  // none.
  bool find_pixels(const Geometry& geometry, Place place, const float* zeros, SquareInput& input) const {
    const SlidingAxis &rows = geometry.axes[0], &columns = geometry.axes[1];
    const int64_t top = place.y - rows.pad, left = place.x - columns.pad;
    const int64_t height = std::min<int64_t>(tile_, rows.positions - place.y);
    const int64_t width = std::min<int64_t>(tile_, columns.positions - place.x);
    const int64_t begin = std::max<int64_t>(-left, 0), end = std::min(width + 2, columns.extent - left);
    const int64_t first_row = std::max<int64_t>(-top, 0), end_row = std::min(height + 2, rows.extent - top);
    const bool is_inside = end - begin == side_ && end_row - first_row == side_;
    if (!is_inside) std::fill_n(input.pixels, points, zeros);
    const int64_t bytes = size_of(types.operand), pitch = columns.pitch * bytes;
    for (int64_t y = first_row; y < end_row; ++y) {
      const int64_t offset =
          (place.image * geometry.image_pitch + (top + y) * rows.pitch) * bytes + left * pitch;
      const float** const line = input.pixels + y * side_;
      for (int64_t x = begin; x < end; ++x)
        line[x] = reinterpret_cast<const float*>(geometry.data + (offset + x * pitch));
    }
    for (int i = 0; i < 2; ++i) {
      input.core_rows[i] = core_start(i, height);
      input.core_columns[i] = core_start(i, width);
    }
    return is_inside;
  }

  int tile_;
  int side_;
  const SquareLoops& loops_;
};

// The largest sum of the sizes of a filter's weights, which are packed in pairs.
template <class Weight>
int64_t largest_filter(const Panels& weights) {
  int64_t largest = 0;
  for (int64_t panel = 0; panel < weights.count; ++panel) {
    std::vector<int64_t> sizes(2 * weights.width);
    const auto* step = reinterpret_cast<const Weight*>(weights.at(0, panel));
    for (int64_t left = weights.panel_bytes / weights.step_bytes; left > 0; --left, step += sizes.size()) {
      for (size_t i = 0; i < sizes.size(); ++i) sizes[i] += std::abs(step[i]);
    }
    for (size_t i = 0; i < sizes.size(); i += 2) largest = std::max(largest, sizes[i] + sizes[i + 1]);
  }
  return largest;
}

}  // namespace

void add_square_forms(WinogradForms& forms, const GemmTypes& types, const Panels& weights, int64_t channels,
                      const WinogradGuard& guard) {
  const CoreTaps cores[] = {{0, 1, 3, 4}, {1, 2, 4, 5}, {3, 4, 6, 7}, {4, 5, 7, 8}};
  const std::optional<TileCheck> check = guard.check_for(cores, channels, kSquareGain);
  if (!check || channels < kFewestSquareChannels) return;
  for (const int tile : {2, 4})
    forms.emplace_back(std::make_unique<SquareForm>(types, weights, channels, tile))->check = *check;
}

void add_integer_forms(WinogradForms& forms, const GemmTypes& types, const Panels& weights,
                       int64_t channels) {
  const int64_t largest = UINT8_MAX * (types.packed == DType::Int8 ? largest_filter<int8_t>(weights)
                                                                   : largest_filter<int16_t>(weights));
  for (const int tile : {2, 4}) {
    if (largest <= INT32_MAX >> spare_bits(tile))
      forms.push_back(std::make_unique<SquareForm>(types, weights, channels, tile));
  }
}

}  // namespace sardonyx::cpu
