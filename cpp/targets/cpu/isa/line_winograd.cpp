#include "targets/cpu/isa/line_winograd.h"

#include "targets/cpu/isa/product_tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

// The pixels are weighted by the coefficients of the polynomial that is zero at every other point.
void transform_input(const LineInput& tile) {
  const int64_t pitch = tile.point_pitch, channels = tile.channels;
  for (int64_t channel = 0; channel < channels; channel += kWidth) {
    Floats d[kLinePoints];
    if (channel + kWidth <= channels) {
      SARDONYX_UNROLLED for (int x = 0; x < kLinePoints; ++x) d[x] = load(tile.pixels[x] + channel);
    } else {
      SARDONYX_UNROLLED for (int x = 0; x < kLinePoints; ++x) {
        d[x] = load_first(tile.pixels[x] + channel, channels - channel);
      }
    }
    float* const to = tile.points + channel;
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
}

// Output i weights each point by its i-th power.
bool transform_output(const LineOutput& tile) {
  Floats probe{};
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
      probe = fma(y, Floats{}, probe);
      y = finished(y, tile.finish, i, column, lanes);
      float* const to = tile.output + i * tile.pixel_pitch + column;
      lanes == kWidth ? store(to, y) : store_first(to, y, lanes);
    }
  }
  return !any(probe != Floats{});
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(LineWinogradLoops, {transform_input, transform_output})
