// Slides the usual kernels along lines, and leaves the others to depthwise_windows.h.
#include "targets/cpu/conv/isa/depthwise.h"

#include "targets/cpu/conv/isa/depthwise_windows.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kLargestGroup = kLanes<float> < 8 ? kLanes<float> : 8;

// How many columns at each end of a tile may lie in the padding: enough for causal and for centred kernels.
constexpr int leading_columns(int taps) { return taps - 1; }
constexpr int trailing_columns(int taps) { return taps / 2; }

constexpr int kRingPitch = PlainMath<float>::kMaxVectors * kLanes<float>;

// One vector of channels of kCount neighbouring outputs, under one of the usual kernels.
template <int kTaps, int kStride, int kCount>
struct Pixels : RegisterTile<PlainMath<float>, kCount, 1> {
  static constexpr int kSpan = (kCount - 1) * kStride + kTaps;
  static constexpr int kLeading = leading_columns(kTaps), kTrailing = kSpan - trailing_columns(kTaps);
  static constexpr float kZeros[kSpan * kRingPitch] = {};

  // From a line with any pitch, in which columns `begin` to `end` of the span exist. Each is loaded once.
  // The cursor is not a pointer, since it may start in the padding.
  template <class Input, int kGroup, int kMember = 0>
  SARDONYX_VECTOR_INLINE void add_line(uintptr_t start, uintptr_t pitch, int64_t begin, int64_t end,
                                       uintptr_t padding, const float* weight, int64_t weight_pitch) {
    uintptr_t cursor = start;
    if constexpr (kGroup > 1) asm volatile("" : "+r"(cursor));  // loading again is cheaper than spilling
    Floats weights[kTaps];
    SARDONYX_UNROLLED for (int t = 0; t < kTaps; ++t) weights[t] = load(weight + t * kGroup * weight_pitch);
    SARDONYX_UNROLLED for (int x = 0; x < kSpan; ++x, cursor += pitch) {
      const bool outside = (x < kLeading && x < begin) || (x >= kTrailing && x >= end);
      uintptr_t place = outside ? padding : cursor;
      asm("" : "+r"(place));  // With a branch, GCC moves all the sums from register to register.
      const Floats value = load_member<kGroup, kMember>(reinterpret_cast<const Input*>(place));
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

// Outputs from `begin` to `end` of line `index`. The last tile and the last vector of channels step back to
// stay whole.
template <class Input, int kTaps, int kStride, int kCount, bool kRing, int kGroup = 1>
[[gnu::noinline]] void convolve_pixels(const DepthwiseCall& call, int64_t index, int64_t begin, int64_t end) {
  using Tile = Pixels<kTaps, kStride, kCount>;
  const TileEpilogue& epilogue = call.epilogue;
  const bool usual = epilogue.addend_count == 1 && epilogue.addends[0].pitch == 0;
  const int64_t weight_pitch = call.weight_pitch, channels = call.channels;
  const auto padding = reinterpret_cast<uintptr_t>(call.padding);
  const int64_t pitch = call.pixel_pitch * sizeof(Input), line_count = call.line_count;
  const std::byte* const* const lines = call.lines + index * call.line_count;
  for (; begin < end; begin += kCount) {
    const int64_t pixel = min(begin, end - kCount);
    const int64_t first = call.first + pixel * kStride, room = call.width - first,
                  row = index * call.count + pixel;
    Ints masks[Tile::kSpan];
    SARDONYX_UNROLLED for (int x = 0; x < Tile::kSpan; ++x) masks[x] =
        splat<int32_t>(x >= -first && x < room ? -1 : 0);

    for (int64_t next = 0; next < channels; next += kLanes<float>) {
      const int64_t channel = min(next, channels - kLanes<float>);
      Tile tile;
      tile.clear();
      const float* weight = static_cast<const float*>(call.weights) + channel;
      if constexpr (kRing) {
#pragma GCC unroll 3
        for (int y = 0; y < kTaps; ++y, weight += kTaps * weight_pitch) {
          const auto* input = reinterpret_cast<const float*>(lines[y]);
          tile.add_ring_line(input ? input + first * kRingPitch + channel : Tile::kZeros, masks, weight,
                             weight_pitch);
        }
      } else {
        const int64_t offset = first * pitch + (call.input_channel + channel) * sizeof(Input);
        for (int64_t y = 0; y < line_count; ++y, weight += kTaps * kGroup * weight_pitch) {
          const auto input = reinterpret_cast<uintptr_t>(lines[y]);
          tile.template add_line<Input, kGroup>(input ? input + offset : padding, input ? pitch : 0, -first,
                                                room, padding, weight, weight_pitch);
        }
      }

      if constexpr (kIsCode<Input>) {
        SARDONYX_UNROLLED for (int p = 0; p < kCount; ++p) tile.sums[p][0] =
            as_stored<Input>(tile.sums[p][0]);
      } else if (usual) {
        const Floats bias = load(epilogue.addends[0].data + channel), low = splat(epilogue.low),
                     high = splat(epilogue.high);
        SARDONYX_UNROLLED for (int p = 0; p < kCount; ++p) tile.sums[p][0] =
            min(max(tile.sums[p][0] + bias, low), high);
      } else {
        tile.apply(epilogue, row, channel);
      }
      tile.write(
          reinterpret_cast<char*>(static_cast<float*>(call.output) + row * call.output_pitch + channel),
          call.output_pitch * sizeof(float));
    }
  }
}

template <class Input, int kTaps, int kStride, int kGroup = 1>
bool convolve_sliding(const DepthwiseCall& call) {
  constexpr int kMost = kSlidingPixels, kFewest = 4;
  if (call.taps != kTaps || call.stride != kStride || call.dilation != 1 || call.count < kMost) return false;
  if (call.group != kGroup || call.channels < kLanes<float>) return false;
  const int64_t reach = call.first + (call.count - 1) * kStride + kTaps;
  if (call.first < -leading_columns(kTaps) || reach > call.width + trailing_columns(kTaps)) return false;
  const int64_t left_over = call.count % kMost;
  const int64_t wide = left_over > kFewest ? call.count : call.count - left_over;
  constexpr bool kHasRing = kGroup == 1 && !kIsCode<Input>;
  const bool reads_ring = call.in_ring && call.line_count == kTaps && call.first >= -(kTaps / 2);
  for (int64_t y = 0; y < call.height; ++y) {
    (reads_ring ? convolve_pixels<Input, kTaps, kStride, kMost, kHasRing, kGroup>
                : convolve_pixels<Input, kTaps, kStride, kMost, false, kGroup>)(call, y, 0, wide);
    if (wide < call.count)
      convolve_pixels<Input, kTaps, kStride, kFewest, false, kGroup>(call, y, wide, call.count);
  }
  return true;
}

template <class T>
void convolve(const DepthwiseCall& call) {
  if constexpr (std::is_same_v<SumOf<T>, float>) {
    if (convolve_sliding<T, 3, 1>(call) || convolve_sliding<T, 3, 2>(call) ||
        convolve_sliding<T, 5, 1>(call) || convolve_sliding<T, 5, 2>(call) ||
        convolve_sliding<T, 7, 1>(call) || convolve_sliding<T, 3, 1, 4>(call))
      return;
    if (call.group == 2) return convolve_windows<T, 2>(call);
    if (call.group == 4) return convolve_windows<T, 4>(call);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (convolve_sliding<T, 3, 1, kLargestGroup>(call) || convolve_sliding<T, 3, 2, kLargestGroup>(call))
      return;
    if (call.group > 4) return convolve_windows<T, kLargestGroup>(call);
  }
  convolve_windows<T>(call);
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(DepthwiseLoops,
                      {{{convolve<float>, convolve<double>}, {convolve<uint32_t>, convolve<uint64_t>}},
                       {convolve<uint8_t>, convolve<int16_t>},
                       kLargestGroup,
                       kRingPitch})
