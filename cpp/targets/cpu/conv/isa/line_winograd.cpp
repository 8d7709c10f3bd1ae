#include "targets/cpu/conv/isa/line_winograd.h"

#include "targets/cpu/conv/isa/tile_norms.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;
constexpr int kCores = kMostLineOutputs / 2;

// The pixels are weighted by the coefficients of the polynomial that is zero at every other point.
SARDONYX_VECTOR_INLINE void transform_pixels(const Floats (&d)[kLinePoints], float* to, int64_t pitch) {
  // `a` and `b` are the squares of the other two pairs of points.
  const auto store_pair = [&](int index, float point, float a, float b) __attribute__((always_inline)) {
    const Floats even = plus(plus(d[6], -a - b, d[4]), a * b, d[2]);
    const Floats odd = plus(plus(d[5], -a - b, d[3]), a * b, d[1]);
    store(to + index * pitch, plus(even, point, odd));
    store(to + (index + 1) * pitch, plus(even, -point, odd));
  };
  store(to, plus(d[6] - d[0], 5.25f, d[2] - d[4]));
  store_pair(1, 1, 0.25f, 4);
  store_pair(3, 0.5f, 1, 4);
  store_pair(5, 2, 1, 0.25f);
  store(to + 7 * pitch, plus(d[7] - d[1], 5.25f, d[3] - d[5]));
}

bool transform_input(const LineInput& given) {
  const LineInput tile = given;  // which no store can then change
  TileNorms<kCores> norms;
  float* points = tile.points;
  for (int64_t line = 0; line < tile.line_count; ++line) {
    const auto extent = static_cast<uint64_t>(tile.lines[line] ? tile.extent : 0);
    for (int64_t piece = 0; piece < tile.pieces; ++piece, points += tile.channels) {
      const float* pixels[kLinePoints];
      int64_t x = tile.origin + tile.first_taps[piece] * tile.dilation;
      SARDONYX_UNROLLED for (int i = 0; i < kLinePoints; ++i, x += tile.stride * tile.dilation) {
        pixels[i] = static_cast<uint64_t>(x) < extent ? tile.lines[line] + x * tile.pixel_pitch : tile.zeros;
      }
      const auto transform = [&](int64_t channel, const auto& load_pixel) __attribute__((always_inline)) {
        const Floats scales = load(tile.check.scales + channel);
        Floats d[kLinePoints], squares{};
        SARDONYX_UNROLLED for (int i = 0; i < kLinePoints; ++i) {
          d[i] = load_pixel(pixels[i] + channel);
          squares = fma(d[i], d[i], squares);
        }
        norms.add_to_tile(squares, scales);
        transform_pixels(d, points + channel, tile.point_pitch);
        if (piece >= tile.core_pieces) return;
        SARDONYX_UNROLLED for (int i = 0; i < kCores; ++i) {
          const float* const* core = pixels + tile.cores[i];
          norms.add_to_core(i, {load_pixel(core[0] + channel), load_pixel(core[1] + channel)}, scales);
        }
      };
      int64_t channel = 0;
      for (; channel + kWidth <= tile.channels; channel += kWidth)
        transform(channel, [](const float* at) { return load(at); });
      if (channel < tile.channels)
        transform(channel, [&](const float* at) { return load_first(at, tile.channels - channel); });
    }
  }
  return norms.passes(tile.check);
}

// Output i weights each point by its i-th power.
void transform_output(const LineOutput& tile) {
  for (int64_t column = 0; column < tile.columns; column += kWidth) {
    const int64_t lanes = min<int64_t>(kWidth, tile.columns - column);
    const auto at = [&](int point) { return load(tile.sums + point * tile.point_pitch + column); };
    const Floats pairs[2][3] = {{at(1) + at(2), at(3) + at(4), at(5) + at(6)},
                                {at(1) - at(2), at(3) - at(4), at(5) - at(6)}};
    SARDONYX_UNROLLED for (int i = 0; i < kMostLineOutputs; ++i) {
      if (i >= tile.pixels) break;
      const auto power = static_cast<float>(1 << i);
      Floats y = plus(plus(pairs[i % 2][0], 1 / power, pairs[i % 2][1]), power, pairs[i % 2][2]);
      if (i == 0) y += at(0);
      if (i + 1 == tile.outputs) y += at(7);
      y = finished(y, tile.epilogue, i, column, lanes);
      float* const to = tile.output + i * tile.pixel_pitch + column;
      lanes == kWidth ? store(to, y) : store_first(to, y, lanes);
    }
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(LineWinogradLoops, {transform_input, transform_output})
