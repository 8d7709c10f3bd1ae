#include "targets/cpu/conv/isa/depthwise.h"

#include <utility>

#include "targets/cpu/gemm/isa/tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// Enough independent sums to hide the latency of a multiply-add.
constexpr int kPixels = 8;

SARDONYX_VECTOR_INLINE bool is_inside(int64_t pixel, int64_t width) {
  return static_cast<uint64_t>(pixel) < static_cast<uint64_t>(width);
}

constexpr int kLargestGroup = kLanes<float> < 8 ? kLanes<float> : 8;

// Input kMember of each group, in all the lanes of that group.
template <int kGroup, int kMember, class V, size_t... kLane>
SARDONYX_VECTOR_INLINE V spread(V inputs, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(inputs, inputs, (kLane / kGroup * kGroup + kMember)...);
}

// Bytes are added up as float32, and their sums stored as int32.
template <class Input>
using SumOf = std::conditional_t<sizeof(Input) == 1, float, Input>;

template <class Input>
SARDONYX_VECTOR_INLINE Vector<SumOf<Input>> as_stored(Vector<SumOf<Input>> sum) {
  if constexpr (sizeof(Input) == 1) return bit_cast<Floats>(convert_lanes<int32_t>(sum));
  return sum;
}

template <int kGroup, int kMember, class Input>
SARDONYX_VECTOR_INLINE Vector<SumOf<Input>> load_member(const Input* inputs) {
  if constexpr (sizeof(Input) == 1) {
    return convert_lanes<float>(load_extended(inputs));
  } else if constexpr (kGroup == kLanes<Input>) {
    return splat(inputs[kMember]);
  } else {
    return spread<kGroup, kMember>(load(inputs), std::make_index_sequence<kLanes<Input>>());
  }
}

template <class T, int kGroup, int kMember = 0, class Input>
SARDONYX_VECTOR_INLINE void add_tap(Vector<T> (&sums)[kPixels], const Input* const (&inputs)[kPixels],
                                    const T* weights, int64_t weight_pitch) {
  const Vector<T> weight = load(weights);
  if constexpr (kMember > 0) asm volatile("" ::: "memory");  // loading again is cheaper than spilling
  SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) {
    multiply_add(sums[p], load_member<kGroup, kMember>(inputs[p]), weight);
  }
  if constexpr (kMember + 1 < kGroup)
    add_tap<T, kGroup, kMember + 1>(sums, inputs, weights + weight_pitch, weight_pitch);
}

// Any kernel.
template <class Input, int kGroup = 1>
void convolve_any(const DepthwiseLine& line) {
  using T = SumOf<Input>;
  const Vector<Input> padding = splat(static_cast<Input>(line.padding));
  const int64_t step = line.stride * line.pixel_pitch;
  for (int64_t channel = 0; channel < line.channels; channel += kLanes<T>) {
    const int64_t lanes = min<int64_t>(kLanes<T>, line.channels - channel);
    for (int64_t pixel = 0; pixel < line.count; pixel += kPixels) {
      Vector<T> sums[kPixels] = {};
      const T* weights = static_cast<const T*>(line.weights) + channel;
      for (int64_t l = 0; l < line.line_count; ++l) {
        const auto* input = reinterpret_cast<const Input*>(line.lines[l]);
        const int64_t width = input ? line.width : 0;
        for (int64_t tap = 0; tap < line.taps; ++tap, weights += kGroup * line.weight_pitch) {
          int64_t x = line.first + pixel * line.stride + tap * line.dilation;
          int64_t offset = x * line.pixel_pitch + channel;
          const Input* inputs[kPixels];
          if (x >= 0 && x + (kPixels - 1) * line.stride < width) {
            SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p, offset += step) inputs[p] = input + offset;
          } else {
            SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p, offset += step, x += line.stride) {
              inputs[p] = is_inside(x, width) ? input + offset : reinterpret_cast<const Input*>(&padding);
            }
          }
          Input ragged[kPixels][kLanes<Input>];
          if (__builtin_expect(lanes < kLanes<T>, 0)) {
            SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) {
              store(ragged[p], load_first(inputs[p], lanes));
              inputs[p] = ragged[p];
            }
          }
          add_tap<T, kGroup>(sums, inputs, weights, line.weight_pitch);
        }
      }
      Vector<T> results[kPixels];
      SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) results[p] = as_stored<Input>(sums[p]);
      for (int64_t p = 0; p < min<int64_t>(kPixels, line.count - pixel); ++p) {
        if constexpr (std::is_same_v<Input, float>) {
          results[p] = finished(results[p], line.epilogue, pixel + p, channel, lanes);
        }
        store_first(static_cast<T*>(line.output) + (pixel + p) * line.output_pitch + channel, results[p],
                    lanes);
      }
    }
  }
}

// How many columns at each end of a tile may lie in the padding: enough for causal and for centred kernels.
constexpr int leading_columns(int taps) { return taps - 1; }
constexpr int trailing_columns(int taps) { return taps / 2; }

constexpr int kRingPitch = PlainMath<float>::kMaxVectors * kLanes<float>;

// One vector of channels of kCount neighbouring outputs.
template <int kTaps, int kStride, int kCount>
struct Pixels : RegisterTile<PlainMath<float>, kCount, 1> {
  static constexpr int kSpan = (kCount - 1) * kStride + kTaps;
  static constexpr int kLeading = leading_columns(kTaps), kTrailing = kSpan - trailing_columns(kTaps);
  static constexpr float kZeros[kSpan * kRingPitch] = {};

  // From a line with any pitch, in which columns `begin` to `end` of the span exist. Each is loaded once.
  // The cursor is not a pointer, since it may start in the padding.
  template <class Input, int kGroup, int kMember = 0>
  SARDONYX_VECTOR_INLINE void add_line(uintptr_t start, uintptr_t pitch, int64_t begin, int64_t end,
                                       Floats padding, const float* weight, int64_t weight_pitch) {
    uintptr_t cursor = start;
    if constexpr (kGroup > 1) asm volatile("" : "+r"(cursor));  // loading again is cheaper than spilling
    Floats weights[kTaps];
    SARDONYX_UNROLLED for (int t = 0; t < kTaps; ++t) weights[t] = load(weight + t * kGroup * weight_pitch);
    SARDONYX_UNROLLED for (int x = 0; x < kSpan; ++x, cursor += pitch) {
      const bool outside = (x < kLeading && x < begin) || (x >= kTrailing && x >= end);
      const Floats value = __builtin_expect(outside, 0)
                               ? padding
                               : load_member<kGroup, kMember>(reinterpret_cast<const Input*>(cursor));
      SARDONYX_UNROLLED for (int t = 0; t < kTaps; ++t) {
        if (x >= t && (x - t) % kStride == 0 && (x - t) / kStride < kCount) {
          multiply_add(this->sums[(x - t) / kStride][0], value, weights[t]);
        }
      }
    }
    if constexpr (kMember + 1 < kGroup)
      add_line<Input, kGroup, kMember + 1>(start, pitch, begin, end, padding, weight + weight_pitch,
                                           weight_pitch);
  }

  // From a ring, where every address is a constant offset and the padding can be read and masked away. It
  // goes tap by tap, so that neighbouring instructions do not wait for one another.
  SARDONYX_VECTOR_INLINE void add_ring_line(const float* input, const Ints (&masks)[kSpan],
                                            const float* weight, int64_t weight_pitch) {
    SARDONYX_UNROLLED for (int t = 0; t < kTaps; ++t) {
      const Floats factor = load(weight + t * weight_pitch);
      asm("" : "+r"(input));  // or GCC keeps each vector for the next tap, and runs out of registers
      SARDONYX_UNROLLED for (int p = 0; p < kCount; ++p) {
        const int x = p * kStride + t;
        Floats value = load(input + x * kRingPitch);
        if (x < kTaps / 2 || x >= kTrailing) value = bit_cast<Floats>(bit_cast<Ints>(value) & masks[x]);
        this->sums[p][0] = fma(value, factor, this->sums[p][0]);
      }
    }
  }
};

// Outputs from `begin` to `end`. The last tile and the last vector of channels step back to stay whole.
template <class Input, int kTaps, int kStride, int kCount, bool kRing, int kGroup = 1>
[[gnu::noinline]] void convolve_pixels(const DepthwiseLine& line, int64_t begin, int64_t end) {
  using Tile = Pixels<kTaps, kStride, kCount>;
  const TileEpilogue& epilogue = line.epilogue;
  const bool usual = epilogue.addend_count == 1 && epilogue.addends[0].pitch == 0;
  const int64_t weight_pitch = line.weight_pitch, channels = line.channels;
  const Vector<Input> empty_pixel = splat(static_cast<Input>(line.padding));
  const Floats padding = sizeof(Input) == 1 ? splat(static_cast<float>(line.padding)) : Floats{};
  for (; begin < end; begin += kCount) {
    const int64_t pixel = min(begin, end - kCount);
    const int64_t first = line.first + pixel * kStride, room = line.width - first;
    Ints masks[Tile::kSpan];
    SARDONYX_UNROLLED for (int x = 0; x < Tile::kSpan; ++x) masks[x] =
        splat<int32_t>(x >= -first && x < room ? -1 : 0);

    for (int64_t next = 0; next < channels; next += kLanes<float>) {
      const int64_t channel = min(next, channels - kLanes<float>);
      Tile tile;
      tile.clear();
      const float* weight = static_cast<const float*>(line.weights) + channel;
      if constexpr (kRing) {
#pragma GCC unroll 3
        for (int y = 0; y < kTaps; ++y, weight += kTaps * weight_pitch) {
          const auto* input = reinterpret_cast<const float*>(line.lines[y]);
          tile.add_ring_line(input ? input + first * kRingPitch + channel : Tile::kZeros, masks, weight,
                             weight_pitch);
        }
      } else {
        for (int64_t y = 0; y < line.line_count; ++y, weight += kTaps * kGroup * weight_pitch) {
          const auto input = reinterpret_cast<uintptr_t>(line.lines[y]);
          tile.template add_line<Input, kGroup>(
              input ? input + (first * line.pixel_pitch + channel) * sizeof(Input)
                    : reinterpret_cast<uintptr_t>(&empty_pixel),
              input ? line.pixel_pitch * sizeof(Input) : 0, -first, room, padding, weight, weight_pitch);
        }
      }

      if constexpr (sizeof(Input) == 1) {
        SARDONYX_UNROLLED for (int p = 0; p < kCount; ++p) tile.sums[p][0] =
            as_stored<Input>(tile.sums[p][0]);
      } else if (usual) {
        const Floats bias = load(epilogue.addends[0].data + channel), low = splat(epilogue.low),
                     high = splat(epilogue.high);
        SARDONYX_UNROLLED for (int p = 0; p < kCount; ++p) tile.sums[p][0] =
            min(max(tile.sums[p][0] + bias, low), high);
      } else {
        tile.apply(epilogue, pixel, channel);
      }
      tile.write(
          reinterpret_cast<char*>(static_cast<float*>(line.output) + pixel * line.output_pitch + channel),
          line.output_pitch * sizeof(float));
    }
  }
}

template <class Input, int kTaps, int kStride, int kGroup = 1>
bool convolve_fixed(const DepthwiseLine& line) {
  constexpr int kMost = 7, kFewest = 4;
  if (line.taps != kTaps || line.stride != kStride || line.dilation != 1 || line.count < kFewest)
    return false;
  if (line.group != kGroup || line.channels < kLanes<float>) return false;
  const int64_t reach = line.first + (line.count - 1) * kStride + kTaps;
  if (line.first < -leading_columns(kTaps) || reach > line.width + trailing_columns(kTaps)) return false;
  const int64_t left_over = line.count % kMost;
  const int64_t wide = left_over > kFewest && line.count > kMost ? line.count : line.count - left_over;
  constexpr bool kHasRing = kGroup == 1 && sizeof(Input) > 1;
  if (kHasRing && line.in_ring && line.line_count == kTaps && line.first >= -(kTaps / 2)) {
    convolve_pixels<Input, kTaps, kStride, kMost, kHasRing, kGroup>(line, 0, wide);
  } else {
    convolve_pixels<Input, kTaps, kStride, kMost, false, kGroup>(line, 0, wide);
  }
  if (wide < line.count)
    convolve_pixels<Input, kTaps, kStride, kFewest, false, kGroup>(line, wide, line.count);
  return true;
}

template <class T>
void convolve(const DepthwiseLine& line) {
  if constexpr (std::is_same_v<SumOf<T>, float>) {
    if (convolve_fixed<T, 3, 1>(line) || convolve_fixed<T, 3, 2>(line) || convolve_fixed<T, 5, 1>(line) ||
        convolve_fixed<T, 5, 2>(line) || convolve_fixed<T, 7, 1>(line))
      return;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (convolve_fixed<T, 3, 1, 4>(line) || convolve_fixed<T, 3, 1, kLargestGroup>(line) ||
        convolve_fixed<T, 3, 2, kLargestGroup>(line))
      return;
    if (line.group == 2) return convolve_any<T, 2>(line);
    if (line.group == 4) return convolve_any<T, 4>(line);
    if (line.group > 4) return convolve_any<T, kLargestGroup>(line);
  }
  convolve_any<T>(line);
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(DepthwiseLoops,
                      {{{convolve<float>, convolve<double>}, {convolve<uint32_t>, convolve<uint64_t>}},
                       convolve<uint8_t>,
                       kLargestGroup,
                       kRingPitch})
