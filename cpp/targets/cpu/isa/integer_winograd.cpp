// Only additions: the weights were doubled along each axis, so that their transform has no halves.
#include "targets/cpu/isa/integer_winograd.h"

#include "targets/cpu/isa/product_tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

using Shorts = Vector<int16_t>;

SARDONYX_VECTOR_INLINE void spread(Shorts& a, Shorts& b, Shorts& c, Shorts& d) {
  const Shorts second = b;
  a -= c;
  b += c;
  c -= second;
  d = second - d;
}

void transform_input(const int16_t* pixels, int64_t line_pitch, int64_t channels, int64_t tiles,
                     int16_t* points, int64_t point_pitch) {
  for (int64_t tile = 0; tile < tiles; ++tile, pixels += 2 * channels, points += channels) {
    for (int64_t c = 0; c < channels; c += kLanes<int16_t>) {
      Shorts d[4][4];
      SARDONYX_UNROLLED for (int x = 0; x < 4; ++x) {
        SARDONYX_UNROLLED for (int y = 0; y < 4; ++y) {
          d[y][x] = load(pixels + y * line_pitch + x * channels + c);
        }
        spread(d[0][x], d[1][x], d[2][x], d[3][x]);
      }
      SARDONYX_UNROLLED for (int y = 0; y < 4; ++y) {
        spread(d[y][0], d[y][1], d[y][2], d[y][3]);
        SARDONYX_UNROLLED for (int x = 0; x < 4; ++x) store(points + (4 * y + x) * point_pitch + c, d[y][x]);
      }
    }
  }
}

void transform_output(const uint32_t* points, int64_t point_pitch, int64_t columns, int64_t tiles,
                      int32_t* pixels) {
  const int64_t line_pitch = 2 * tiles * columns;
  for (int64_t tile = 0; tile < tiles; ++tile, points += columns, pixels += 2 * columns) {
    for (int64_t c = 0; c < columns; c += kLanes<uint32_t>) {
      UInts m[2][4];
      SARDONYX_UNROLLED for (int x = 0; x < 4; ++x) {
        const uint32_t* from = points + x * point_pitch + c;
        const UInts second = load(from + 4 * point_pitch), third = load(from + 8 * point_pitch);
        m[0][x] = load(from) + second + third;
        m[1][x] = second - third - load(from + 12 * point_pitch);
      }
      SARDONYX_UNROLLED for (int y = 0; y < 2; ++y) {
        int32_t* to = pixels + y * line_pitch + c;
        store(to, bit_cast<Ints>(m[y][0] + m[y][1] + m[y][2]) >> 2);
        store(to + columns, bit_cast<Ints>(m[y][1] - m[y][2] - m[y][3]) >> 2);
      }
    }
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(IntegerWinogradLoops, {transform_input, transform_output})
