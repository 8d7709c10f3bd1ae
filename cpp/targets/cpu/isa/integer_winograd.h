// The transforms of Winograd's F(2x2, 3x3) on integers, where it is exact.
#pragma once

#include <cstdint>

namespace sardonyx::cpu {

// Channels come in multiples of this: the int16 lanes of the widest vector.
constexpr int64_t kIntegerWinogradChannels = 32;

// Both take a run of tiles that lie side by side. Pitches count elements, and a tile has 16 points.
struct IntegerWinogradLoops {
  // From four lines of dense pixels to points[16][tiles][channels].
  void (*transform_input)(const int16_t* pixels, int64_t line_pitch, int64_t channels, int64_t tiles,
                          int16_t* points, int64_t point_pitch);
  // From points[16][tiles][columns], which are four times too large, to pixels[2][2 * tiles][columns].
  void (*transform_output)(const uint32_t* points, int64_t point_pitch, int64_t columns, int64_t tiles,
                           int32_t* pixels);
};

}  // namespace sardonyx::cpu
