#include "targets/cpu/conv/winograd.h"

#include "targets/cpu/isa/winograd.h"

namespace sardonyx::cpu {
namespace {

constexpr int kTaps = 9;
// For WinogradGuard::check_for. With it, the worst errors that tests find are about half of the bound.
constexpr double kGain = 48;
// With fewer channels the transforms cost more than they save.
constexpr int64_t kFewestChannels = 8;
// Keeps arrays that are walked together out of each other's cache sets.
constexpr int64_t kSkew = kAlignment / sizeof(float);
// Transformed weights up to this size can be shared through the last-level cache.
constexpr int64_t kMostSharedWeightBytes = 5 << 20;

// That pays when there are several blocks of tiles. A block should stay in L2, yet repay reading the weights.
constexpr int64_t kManyTiles = 96;
constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kSmallBlock = 24;
// Otherwise each block transforms the weights again, and so is larger.
constexpr int64_t kLargeBlock = 64;
// Channels in a chunk. With few tiles the transformed weights are hardly reused, and must stay near L1.
constexpr int64_t kFewTiles = 8;
constexpr int64_t kShortChunk = 48;
constexpr int64_t kLongChunk = 256;
// Of input tiles, for a few microseconds of transforming.
constexpr int64_t kGrainChannels = 512;

// How the work is cut. Either the threads share all the transformed weights, and each takes blocks of
// tiles; or they share one block of transformed tiles after another, and each takes panels of weights.
struct Layout {
  Layout(const Geometry& geometry, int tile, const Panels& weights, int threads)
      : side(tile + 2),
        points(side * side),
        across(divide_up(geometry.axes[1].positions, tile)),
        down(divide_up(geometry.axes[0].positions, tile)),
        tiles(geometry.images * down * across) {
    const int64_t channels = round_up(geometry.channels, kSkew);
    const int64_t all_weights = points * channels * weights.count * weights.width * sizeof(float);
    shares_weights = all_weights <= kMostSharedWeightBytes && tiles >= kManyTiles;
    const int64_t most_channels = tiles <= kFewTiles ? kShortChunk : kLongChunk;
    chunk = round_up(divide_up(channels, divide_up(channels, most_channels)), kSkew);
    chunks = divide_up(geometry.channels, chunk);
    if (shares_weights) {
      const int64_t most = std::clamp<int64_t>(kBlockBytes / (points * channels * sizeof(float)), kSmallBlock,
                                               2 * kSmallBlock);
      blocks = round_up(divide_up(tiles, most), threads);
    } else {
      blocks = divide_up(tiles, kLargeBlock);
    }
    blocks = std::min(blocks, tiles);
    block = divide_up(tiles, blocks);
    input_pitch = block * chunk + kSkew;
    weight_pitch = chunk * weights.width + kSkew;
    sum_pitch = round_up(block * weights.width, 2 * kSkew) + kSkew;
  }

  int64_t input_floats() const { return chunks * points * input_pitch; }
  int64_t panel_floats() const { return chunks * points * weight_pitch; }
  int64_t shared_floats(const Panels& weights) const {
    return shares_weights ? weights.count * panel_floats() : input_floats();
  }

  int side;
  int points;
  int64_t across;
  int64_t down;
  int64_t tiles;
  bool shares_weights;
  int64_t chunk;  // channels
  int64_t chunks;
  int64_t block;  // tiles, at most
  int64_t blocks;
  // From one point to the next.
  int64_t input_pitch;
  int64_t weight_pitch;
  int64_t sum_pitch;
};

class Winograd {
 public:
  Winograd(const Geometry& geometry, int tile, const TileCheck& check, const std::byte* zeros,
           const FactorTypes& types, const Panels& weights, const Output& output, int threads)
      : geometry_(geometry),
        tile_(tile),
        check_(check),
        zeros_(reinterpret_cast<const float*>(zeros)),
        types_(types),
        weights_(weights),
        output_(output),
        layout_(geometry, tile, weights, threads),
        loops_(loops<WinogradLoops>(types.isa)),
        form_(tile == 2 ? loops_.two : loops_.four),
        transform_weights_(form_.transform_weights[types.packed == DType::Float32    ? 0
                                                   : types.packed == DType::BFloat16 ? 1
                                                                                     : 2]) {}

  std::vector<PixelRun> run(float* shared, Stream& stream) const {
    bool* const passed = reinterpret_cast<bool*>(shared + layout_.shared_floats(weights_));
    const int64_t sums = layout_.points * layout_.sum_pitch;
    const int64_t results =
        output_.is_direct() ? 0 : round_up(tile_ * tile_ * layout_.block * weights_.width, kSkew);
    const int64_t own =
        layout_.shares_weights ? layout_.input_floats() : 2 * layout_.side * layout_.weight_pitch;
    const Scratch scratch = stream.thread_scratch((sums + results + own) * sizeof(float));
    ThreadPool& pool = stream.pool();
    const auto block_at = [&](int64_t index) {
      const int64_t first = layout_.tiles * index / layout_.blocks;
      return Block{first, layout_.tiles * (index + 1) / layout_.blocks - first, passed + first};
    };

    if (layout_.shares_weights) {
      pool.run(weights_.count * layout_.chunks, [&](int64_t task, int) {
        float* const points = shared + task * layout_.points * layout_.weight_pitch;
        for (int pair = 0; pair < layout_.side / 2; ++pair) {
          const auto place = [&](int half) {
            return points + row_of(pair, half) * layout_.side * layout_.weight_pitch;
          };
          transform_weights(task / layout_.chunks, task % layout_.chunks, pair, place(0), place(1));
        }
      });
      pool.run(layout_.blocks, [&](int64_t index, int thread) {
        float* const memory = scratch.of<float>(thread);
        const Block block = block_at(index);
        transform_inputs(block, 0, block.count, memory + sums + results);
        if (block.has_failed()) return;
        for (int64_t panel = 0; panel < weights_.count; ++panel) {
          multiply_by_shared(block, memory + sums + results, shared, panel, memory);
          finish(block, panel, memory, memory + sums);
        }
      });
      return failed_pixels(passed);
    }
    for (int64_t index = 0; index < layout_.blocks; ++index) {
      const Block block = block_at(index);
      pool.split(block.count, divide_up(kGrainChannels, geometry_.channels),
                 [&](int64_t begin, int64_t end, int) { transform_inputs(block, begin, end, shared); });
      if (block.has_failed()) continue;
      pool.run(weights_.count, [&](int64_t panel, int thread) {
        float* const memory = scratch.of<float>(thread);
        transform_and_multiply(block, shared, panel, memory + sums + results, memory);
        finish(block, panel, memory, memory + sums);
      });
    }
    return failed_pixels(passed);
  }

 private:
  struct Block {
    int64_t first;
    int64_t count;
    bool* passed;  // by tile

    bool has_failed() const { return std::count(passed, passed + count, true) == 0; }
  };
  // Of a tile's first output.
  struct Place {
    int64_t image;
    int64_t y;
    int64_t x;
  };

  Place place_of(int64_t tile) const {
    const int64_t line = tile / layout_.across;
    return {line / layout_.down, line % layout_.down * tile_, tile % layout_.across * tile_};
  }

  // Points `input` at the pixels that a tile's outputs read, and at zeros for the others.
  void find_pixels(Place place, WinogradInput& input) const {
    const SlidingAxis &rows = geometry_.axes[0], &columns = geometry_.axes[1];
    const int64_t top = place.y - rows.pad, left = place.x - columns.pad;
    const int64_t height = std::min<int64_t>(tile_, rows.positions - place.y);
    const int64_t width = std::min<int64_t>(tile_, columns.positions - place.x);
    const int64_t begin = std::max<int64_t>(-left, 0), end = std::min(width + 2, columns.extent - left);
    const int64_t first_row = std::max<int64_t>(-top, 0), end_row = std::min(height + 2, rows.extent - top);
    if (end - begin < layout_.side || end_row - first_row < layout_.side)
      std::fill_n(input.pixels, layout_.points, zeros_);
    const auto* image = reinterpret_cast<const float*>(geometry_.data) + place.image * geometry_.image_pitch;
    for (int64_t y = first_row, pitch = columns.pitch; y < end_row; ++y) {
      const int64_t offset = (top + y) * rows.pitch + left * pitch;
      const float** const line = input.pixels + y * layout_.side;
      for (int64_t x = begin; x < end; ++x) line[x] = image + (offset + x * pitch);
    }
    for (int i = 0; i < 2; ++i) {
      input.core_rows[i] = core_start(i, height);
      input.core_columns[i] = core_start(i, width);
    }
  }

  int64_t channels_in(int64_t chunk) const {
    return std::min(layout_.chunk, geometry_.channels - chunk * layout_.chunk);
  }
  int64_t columns_in(int64_t panel) const {
    return std::min(weights_.width, geometry_.filters - panel * weights_.width);
  }
  const std::byte* taps_of(int64_t panel, int64_t chunk) const {
    return weights_.at(0, panel) + chunk * layout_.chunk * weights_.step_bytes;
  }
  // Rows of points are transformed in pairs.
  int row_of(int pair, int half) const { return pair == 0 ? half * (layout_.side - 1) : 2 * pair - 1 + half; }

  void transform_inputs(Block block, int64_t begin, int64_t end, float* points) const {
    WinogradInput input{{},
                        geometry_.channels,
                        nullptr,
                        layout_.chunk,
                        layout_.points * layout_.input_pitch,
                        layout_.input_pitch};
    input.check = check_;
    for (int64_t i = begin; i < end; ++i) {
      find_pixels(place_of(block.first + i), input);
      input.points = points + i * layout_.chunk;
      block.passed[i] = form_.transform_input(input);
    }
  }

  void transform_weights(int64_t panel, int64_t chunk, int pair, float* first_row, float* second_row) const {
    transform_weights_({taps_of(panel, chunk), weights_.segment_bytes,
                        channels_in(chunk) * weights_.width / types_.loop->lanes, row_of(pair, 0), first_row,
                        second_row, layout_.weight_pitch});
  }

  WinogradProduct product_for(Block block, const float* inputs, int64_t panel, int64_t chunk, int first_point,
                              float* sums) const {
    return {.inputs = inputs + (chunk * layout_.points + first_point) * layout_.input_pitch,
            .input_point_pitch = layout_.input_pitch,
            .input_tile_pitch = layout_.chunk,
            .weight_point_pitch = layout_.weight_pitch,
            .sums = sums + first_point * layout_.sum_pitch,
            .sum_point_pitch = layout_.sum_pitch,
            .width = weights_.width,
            .points = layout_.side,
            .tiles = block.count,
            .channels = channels_in(chunk),
            .vectors = static_cast<int>(divide_up(columns_in(panel), types_.loop->lanes)),
            .accumulates = chunk > 0};
  }

  void multiply_by_shared(Block block, const float* inputs, const float* weights, int64_t panel,
                          float* sums) const {
    const std::byte* upcoming[kMaxWinogradSide];
    for (int64_t chunk = 0; chunk < layout_.chunks; ++chunk) {
      for (int point = 0; point < layout_.points; point += layout_.side) {
        WinogradProduct product = product_for(block, inputs, panel, chunk, point, sums);
        product.weights = weights + panel * layout_.panel_floats() +
                          (chunk * layout_.points + point) * layout_.weight_pitch;
        for (int i = 0; i < layout_.side; ++i) {
          upcoming[i] =
              reinterpret_cast<const std::byte*>(product.weights + (layout_.side + i) * layout_.weight_pitch);
        }
        product.upcoming = upcoming;
        product.upcoming_bytes = layout_.weight_pitch * static_cast<int64_t>(sizeof(float));
        loops_.multiply(product);
      }
    }
  }

  void transform_and_multiply(Block block, const float* inputs, int64_t panel, float* rows,
                              float* sums) const {
    float* const halves[] = {rows, rows + layout_.side * layout_.weight_pitch};
    // Each point's product fetches a part of one tap of the next chunk.
    const int parts = layout_.points / kTaps;
    const int64_t part_bytes = layout_.chunk * weights_.step_bytes / parts;
    const std::byte* upcoming[kMaxWinogradSide * kMaxWinogradSide];
    for (int64_t chunk = 0; chunk < layout_.chunks; ++chunk) {
      const std::byte* next = chunk + 1 < layout_.chunks ? taps_of(panel, chunk + 1) : taps_of(panel + 1, 0);
      std::fill(upcoming, upcoming + layout_.points, next);
      for (int tap = 0; tap < kTaps; ++tap) {
        for (int part = 0; part < parts; ++part) {
          upcoming[tap * parts + part] = next + tap * weights_.segment_bytes + part * part_bytes;
        }
      }
      for (int pair = 0; pair < layout_.side / 2; ++pair) {
        transform_weights(panel, chunk, pair, halves[0], halves[1]);
        for (int half = 0; half < 2; ++half) {
          WinogradProduct product =
              product_for(block, inputs, panel, chunk, row_of(pair, half) * layout_.side, sums);
          product.weights = halves[half];
          product.upcoming = upcoming + (2 * pair + half) * layout_.side;
          product.upcoming_bytes = part_bytes;
          loops_.multiply(product);
        }
      }
    }
  }

  // Goes by runs of tiles that lie side by side.
  void finish(Block block, int64_t panel, const float* sums, float* results) const {
    const int64_t height = geometry_.axes[0].positions, width = geometry_.axes[1].positions;
    const int64_t column = panel * weights_.width, columns = columns_in(panel);
    const int64_t output_pitch = output_.pitch() / types_.width;
    const Finish finish = output_.finish_at(0, column);
    for (int64_t done = 0; done < block.count;) {
      const Place start = place_of(block.first + done);
      const int64_t pixels = std::min(width - start.x, (block.count - done) * tile_);
      const int64_t first_pixel = (start.image * height + start.y) * width + start.x;
      const bool direct = output_.is_direct();
      WinogradOutput tile{
          .point_pitch = layout_.sum_pitch,
          .columns = columns,
          .rows = static_cast<int>(std::min<int64_t>(tile_, height - start.y)),
          .output = direct ? reinterpret_cast<float*>(output_.place(first_pixel, column)) : results,
          .row_pitch = direct ? width * output_pitch : pixels * columns,
          .pixel_pitch = direct ? output_pitch : columns,
          .finish = &finish,
          .pixels_per_row = width};
      for (int64_t x = 0; x < pixels; x += tile_, ++done, tile.output += tile_ * tile.pixel_pitch) {
        tile.sums = sums + done * weights_.width;
        tile.pixels = static_cast<int>(std::min<int64_t>(tile_, pixels - x));
        tile.first_pixel = first_pixel + x;
        form_.transform_output(tile);
      }
      // Whole lines are consecutive in the output.
      const int lines = pixels == width ? tile.rows : 1;
      for (int y = 0; y < tile.rows && !direct; y += lines) {
        output_.store(results + y * tile.row_pitch, columns, first_pixel + y * width, lines * pixels, column,
                      columns);
      }
    }
  }

  std::vector<PixelRun> failed_pixels(const bool* passed) const {
    const int64_t height = geometry_.axes[0].positions, width = geometry_.axes[1].positions;
    std::vector<PixelRun> runs;
    for (int64_t first = 0; first < layout_.tiles; first += layout_.across) {
      if (std::count(passed + first, passed + first + layout_.across, false) == 0) continue;
      const Place place = place_of(first);
      for (int64_t y = place.y; y < std::min(place.y + tile_, height); ++y) {
        for (int64_t x = 0, tile = first; x < width; x += tile_, ++tile) {
          if (!passed[tile])
            append_run(runs, {(place.image * height + y) * width + x, std::min<int64_t>(tile_, width - x)});
        }
      }
    }
    return runs;
  }

  const Geometry& geometry_;
  const int tile_;
  const TileCheck check_;
  const float* const zeros_;
  const FactorTypes& types_;
  const Panels& weights_;
  const Output& output_;
  const Layout layout_;
  const WinogradLoops& loops_;
  const WinogradForm& form_;
  void (*const transform_weights_)(const WinogradWeights&);
};

}  // namespace

int winograd_tile(const Geometry& geometry, const FactorTypes& types) {
  if (geometry.rank != 2 || geometry.channels < kFewestChannels) return 0;
  for (const SlidingAxis& axis : {geometry.axes[0], geometry.axes[1]}) {
    if (axis.taps != 3 || axis.stride != 1 || axis.dilation != 1) return 0;
  }

  // In multiply-adds. Making or using one point costs about as much as these many.
  constexpr double kInputPoint = 7, kOutputPoint = 6, kWeightPoint = 4, kSlowerProduct = 1.1;
  const int64_t height = geometry.axes[0].positions, width = geometry.axes[1].positions;
  const auto channels = static_cast<double>(geometry.channels);
  const auto filters = static_cast<double>(round_up(geometry.filters, types.loop->lanes));
  double least = static_cast<double>(kTaps * geometry.images * height * width) * channels * filters;
  int best = 0;
  for (const int tile : {2, 4}) {
    const auto tiles =
        static_cast<double>(geometry.images * divide_up(height, tile) * divide_up(width, tile));
    const double cost = (tile + 2) * (tile + 2) *
                        (tiles * (channels * kInputPoint + filters * kOutputPoint) +
                         (tiles * kSlowerProduct + kWeightPoint) * channels * filters);
    if (cost >= least) continue;
    least = cost;
    best = tile;
  }
  return best;
}

size_t winograd_shared_bytes(const Geometry& geometry, int tile, const Panels& weights, int threads) {
  const Layout layout(geometry, tile, weights, threads);
  return layout.shared_floats(weights) * sizeof(float) + round_up(layout.tiles, kAlignment);
}

std::optional<TileCheck> winograd_check(const WinogradGuard& guard, int64_t channels) {
  const CoreTaps cores[] = {{0, 1, 3, 4}, {1, 2, 4, 5}, {3, 4, 6, 7}, {4, 5, 7, 8}};
  return guard.check_for(cores, channels, kGain);
}

std::vector<PixelRun> convolve_winograd(const Geometry& geometry, int tile, const TileCheck& check,
                                        const std::byte* zeros, const FactorTypes& types,
                                        const Panels& weights, const Output& output, std::byte* shared,
                                        Stream& stream) {
  return Winograd(geometry, tile, check, zeros, types, weights, output, stream.pool().threads())
      .run(reinterpret_cast<float*>(shared), stream);
}

}  // namespace sardonyx::cpu
