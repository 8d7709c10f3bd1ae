// Depthwise convolution of some output lines, with the channels in the lanes.
#pragma once

#include "targets/cpu/gemm/microkernel.h"

namespace sardonyx::cpu {

constexpr int64_t kRingMargin = 4;
// A window slides along so many outputs in registers. Shorter lines are best given several at a time.
constexpr int kSlidingPixels = 7;

// Pitches are in elements.
struct DepthwiseCall {
  // For each output line, the input lines that the kernel's outer axes cover; null in the padding.
  const std::byte* const* lines;
  int64_t line_count;
  int64_t height;              // output lines
  int64_t input_channel = 0;   // the first that is read
  int64_t width;               // pixels outside [0, width) are padding
  const void* padding;         // a pixel of that, in whole vectors
  bool skips_padding = false;  // it is zero, and the weights are finite
  int64_t pixel_pitch;
  // Whether that is DepthwiseLoops::ring_pitch, and kRingMargin pixels can be read on each side of a line.
  bool in_ring;

  // Along a line, tap t of output i reads pixel first + i * stride + t * dilation.
  int64_t first;
  int64_t stride;
  int64_t dilation;
  int64_t taps;

  const void* weights;  // [line][tap][input of the group][channel], readable in whole vectors
  int64_t weight_pitch;

  void* output;
  int64_t output_pitch;
  int64_t count;  // of each line; the next follows it
  int64_t channels;
  int group = 1;  // each output channel reads so many inputs; above 1, a power of two up to
                  // DepthwiseLoops::largest_group
  TileEpilogue epilogue;
};

struct DepthwiseLoops {
  void (*convolve[2][2])(const DepthwiseCall&);     // [is an integer][has 64 bits]
  void (*convolve_codes[2])(const DepthwiseCall&);  // uint8 or int16 by whole float32 weights, to int32
  int largest_group;                                // of float32; of codes, half that
  int64_t ring_pitch;                               // the widest panel of float32
};

}  // namespace sardonyx::cpu
