// Depthwise convolution under any kernel.
#pragma once

#include "targets/cpu/conv/isa/depthwise.h"
#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

// Codes are added up as float32, and their sums stored as int32.
template <class Input>
constexpr bool kIsCode = sizeof(Input) < sizeof(float);
template <class Input>
using SumOf = std::conditional_t<kIsCode<Input>, float, Input>;

template <class Input>
SARDONYX_VECTOR_INLINE Vector<SumOf<Input>> as_stored(Vector<SumOf<Input>> sum) {
  if constexpr (kIsCode<Input>) return bit_cast<Floats>(convert_lanes<int32_t>(sum));
  return sum;
}

// Input kMember of each group, in all the lanes of that group.
template <int kGroup, int kMember, bool kRagged = false, class Input>
SARDONYX_VECTOR_INLINE Vector<SumOf<Input>> load_member(const Input* inputs,
                                                        [[maybe_unused]] int64_t lanes = 0) {
  Vector<SumOf<Input>> all;
  if constexpr (kIsCode<Input>) {
    const Vector<Input> copy = kRagged ? load_first(inputs, lanes) : Vector<Input>{};
    all = convert_lanes<float>(load_extended(kRagged ? reinterpret_cast<const Input*>(&copy) : inputs));
  } else if constexpr (kGroup == kLanes<Input>) {
    return splat(inputs[kMember]);
  } else {
    all = kRagged ? load_first(inputs, lanes) : load(inputs);
  }
  return shuffle<[](int lane) { return lane / kGroup * kGroup + kMember; }>(all, all);
}

// Tiles of any outputs, each with an address for each tap. So they suit any kernel, and may span lines.
template <class Input, int kGroup, int kPixels>
class Windows {
 public:
  // One tile, and those after it that differ only by a shift. Returns the pixel after them.
  static int64_t convolve(const DepthwiseCall& call, int64_t pixel) {
    Windows windows(call, pixel);
    const std::byte* const* lines[kPixels];
    int64_t starts[kPixels], y = pixel / call.count, i = pixel % call.count;
    const int64_t room = call.width - 1 - (call.taps - 1) * call.dilation - call.first;
    if (call.first + i * call.stride >= 0 && room >= 0)
      windows.tiles_ = max<int64_t>((min(call.count, room / call.stride + 1) - i) / kPixels, 1);
    for (int64_t l = 0; l < call.line_count && !call.skips_padding; ++l) {
      if (!call.lines[y * call.line_count + l]) windows.tiles_ = 1;
    }
    for (int p = 0; p < kPixels; ++p) {
      lines[p] = call.lines + y * call.line_count;
      starts[p] = call.first + i * call.stride;
      y += ++i == call.count;
      if (i == call.count) i = 0;
    }
    windows.add_kernel(lines, starts);
    return pixel + windows.tiles_ * kPixels;
  }

 private:
  using T = SumOf<Input>;
  static constexpr int kWidth = kLanes<T>, kMostTaps = 128;

  struct Tap {
    const Input* inputs[kPixels];
    const T* weights;
  };

  Windows(const DepthwiseCall& call, int64_t pixel) : call_(call), pixel_(pixel) {}

  void add_kernel(const std::byte* const* const (&lines)[kPixels], const int64_t (&starts)[kPixels]) {
    const DepthwiseCall call = call_;  // which no store can then change
    Tap* tap = taps_;
    const T* weights = static_cast<const T*>(call.weights);
    for (int64_t l = 0; l < call.line_count; ++l) {
      for (int64_t t = 0; t < call.taps; ++t, weights += kGroup * call.weight_pitch) {
        if (tap == taps_ + kMostTaps) {
          add_taps(tap, /*ends=*/false);
          tap = taps_;
        }
        bool counts = !call.skips_padding;
        SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) {
          const auto* line = reinterpret_cast<const Input*>(lines[p][l]);
          const int64_t x = starts[p] + t * call.dilation;
          const bool is_inside = line && static_cast<uint64_t>(x) < static_cast<uint64_t>(call.width);
          tap->inputs[p] = is_inside ? line + x * call.pixel_pitch + call.input_channel
                                     : static_cast<const Input*>(call.padding);
          counts |= is_inside;
        }
        tap->weights = weights;
        tap += counts;
      }
    }
    add_taps(tap, /*ends=*/true);
  }

  // Until it `ends`, the sums wait in the output.
  [[gnu::noinline]] void add_taps(const Tap* end, bool ends) {
    const int64_t channels = call_.channels;
    for (int64_t first = 0; first < tiles_ * kPixels; first += kPixels) {
      int64_t channel = 0;
      if constexpr (std::is_same_v<T, float>) {
        for (; channel + 2 * kWidth <= channels; channel += 2 * kWidth)
          add_tile<2, false>(first, channel, end, ends);
      }
      for (; channel + kWidth <= channels; channel += kWidth) add_tile<1, false>(first, channel, end, ends);
      if constexpr (kGroup < kWidth) {
        if (channel < channels) add_ragged_tile(first, channel, end, ends);
      }
    }
    resumes_ = true;
  }

  // Apart, since its partial loads would make the whole tiles spill.
  [[gnu::noinline]] void add_ragged_tile(int64_t first, int64_t channel, const Tap* end, bool ends) const {
    add_tile<1, true>(first, channel, end, ends);
  }

  template <int kVectors, bool kRagged>
  SARDONYX_VECTOR_INLINE void add_tile(int64_t first, int64_t channel, const Tap* end, bool ends) const {
    const int64_t lanes = kRagged ? call_.channels - channel : kWidth, pitch = call_.output_pitch,
                  row = pixel_ + first;
    const int64_t shift = first * call_.stride * call_.pixel_pitch + channel,
                  weight_pitch = call_.weight_pitch;
    T* const output = static_cast<T*>(call_.output) + row * pitch + channel;
    RegisterTile<PlainMath<T>, kPixels, kVectors> tile;
    tile.clear();
    if (resumes_ && !kRagged) tile.read(reinterpret_cast<char*>(output), pitch * sizeof(T));
    SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) {
      if (resumes_ && kRagged) tile.sums[p][0] = load_first(output + p * pitch, lanes);
    }
    for (const Tap* tap = taps_; tap != end; ++tap) {
      const Input* inputs[kPixels];
      SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) inputs[p] = tap->inputs[p] + shift;
      add_tap<kRagged>(tile.sums, inputs, lanes, tap->weights + channel, weight_pitch);
    }
    if constexpr (std::is_same_v<Input, float> && !kRagged) {
      if (ends) tile.apply(call_.epilogue, row, channel);
    }
    SARDONYX_UNROLLED for (int i = 0; i < kPixels * kVectors; ++i) {
      Vector<T> sum = tile.sums[i / kVectors][i % kVectors];
      if (ends) sum = as_stored<Input>(sum);
      if constexpr (std::is_same_v<Input, float> && kRagged) {
        if (ends) sum = finished(sum, call_.epilogue, row + i, channel, lanes);
      }
      store_first(output + i / kVectors * pitch + i % kVectors * kWidth, sum, lanes);
    }
  }

  template <bool kRagged, int kMember = 0, int kVectors>
  SARDONYX_VECTOR_INLINE static void add_tap(Vector<T> (&sums)[kPixels][kVectors],
                                             const Input* const (&inputs)[kPixels], int64_t lanes,
                                             const T* weights, int64_t weight_pitch) {
    if constexpr (kMember > 0) asm volatile("" ::: "memory");  // loading again is cheaper than spilling
    SARDONYX_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Vector<T> weight = load(weights + v * kWidth);
      SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) {
        multiply_add(sums[p][v], load_member<kGroup, kMember, kRagged>(inputs[p] + v * kWidth, lanes),
                     weight);
      }
    }
    if constexpr (kMember + 1 < kGroup)
      add_tap<kRagged, kMember + 1>(sums, inputs, lanes, weights + weight_pitch, weight_pitch);
  }

  const DepthwiseCall& call_;
  int64_t pixel_;
  int64_t tiles_ = 1;
  bool resumes_ = false;
  Tap taps_[kMostTaps];
};

// The last tile steps back to stay whole.
template <class Input, int kGroup = 1>
void convolve_windows(const DepthwiseCall& call) {
  const int64_t pixels = call.height * call.count;
  int64_t pixel = 0;
  while (pixels >= 6 && pixel + 3 < pixels)
    pixel = Windows<Input, kGroup, 6>::convolve(call, min(pixel, pixels - 6));
  while (pixels >= 3 && pixel + 1 < pixels)
    pixel = Windows<Input, kGroup, 3>::convolve(call, min(pixel, pixels - 3));
  while (pixel < pixels) pixel = Windows<Input, kGroup, 1>::convolve(call, pixel);
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE
