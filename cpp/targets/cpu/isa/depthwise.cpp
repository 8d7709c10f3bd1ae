#include "targets/cpu/isa/depthwise.h"

#include "targets/cpu/isa/product_tile.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// Enough independent sums to hide the latency of a multiply-add.
constexpr int kPixels = 8;

SARDONYX_VECTOR_INLINE bool is_inside(int64_t pixel, int64_t width) {
  return static_cast<uint64_t>(pixel) < static_cast<uint64_t>(width);
}

// Any kernel, for the channels from `channel` on.
template <class T>
void convolve_any(const DepthwiseLine& line, int64_t channel) {
  for (; channel < line.channels; channel += kLanes<T>) {
    const int64_t lanes = min<int64_t>(kLanes<T>, line.channels - channel);
    for (int64_t pixel = 0; pixel < line.count; pixel += kPixels) {
      Vector<T> sums[kPixels] = {};
      const T* weights = static_cast<const T*>(line.weights) + channel;
      for (int64_t l = 0; l < line.line_count; ++l) {
        const T* input = reinterpret_cast<const T*>(line.lines[l]);
        const int64_t width = input ? line.width : 0;
        for (int64_t tap = 0; tap < line.taps; ++tap, weights += line.weight_pitch) {
          const Vector<T> weight = load(weights);
          int64_t x = line.first + pixel * line.stride + tap * line.dilation;
          if (x >= 0 && x + (kPixels - 1) * line.stride < width && lanes == kLanes<T>) {
            SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p, x += line.stride) {
              multiply_add(sums[p], load(input + x * line.pixel_pitch + channel), weight);
            }
            continue;
          }
          SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p, x += line.stride) {
            Vector<T> value{};
            if (is_inside(x, width)) value = load_first(input + x * line.pixel_pitch + channel, lanes);
            multiply_add(sums[p], value, weight);
          }
        }
      }
      Vector<T> results[kPixels];
      SARDONYX_UNROLLED for (int p = 0; p < kPixels; ++p) results[p] = sums[p];
      for (int64_t p = 0; p < min<int64_t>(kPixels, line.count - pixel); ++p) {
        if constexpr (std::is_same_v<T, float>) {
          results[p] = finished(results[p], line.finish, pixel + p, channel, lanes);
        }
        store_first(static_cast<T*>(line.output) + (pixel + p) * line.output_pitch + channel, results[p],
                    lanes);
      }
    }
  }
}

// kCount outputs from `pixel` on, in every whole vector of channels. Each input is loaded once.
template <int kTaps, int kStride, int kCount>
void convolve_pixels(const DepthwiseLine& line, int64_t pixel) {
  constexpr int kSpan = (kCount - 1) * kStride + kTaps;
  const int64_t first = line.first + pixel * kStride;
  const int64_t pitch = line.pixel_pitch;
  uint32_t inside = 0;
  for (int x = 0; x < kSpan; ++x) inside |= uint32_t{is_inside(first + x, line.width)} << x;

  for (int64_t channel = 0; channel + kLanes<float> <= line.channels; channel += kLanes<float>) {
    ProductTile<PlainMath<float>, kCount, 1> tile;
    tile.clear();
    const float* weight = static_cast<const float*>(line.weights) + channel;
    for (int64_t l = 0; l < line.line_count; ++l) {
      Floats weights[kTaps];
      SARDONYX_UNROLLED for (int t = 0; t < kTaps; ++t, weight += line.weight_pitch) weights[t] =
          load(weight);
      const auto* input = reinterpret_cast<const float*>(line.lines[l]);
      const uint32_t present = input ? inside : 0;
      const auto add = [&](auto is_present) __attribute__((always_inline)) {
        int64_t offset = first * pitch + channel;
        SARDONYX_UNROLLED for (int x = 0; x < kSpan; ++x, offset += pitch) {
          const Floats value = is_present(x) ? load(input + offset) : Floats{};
          SARDONYX_UNROLLED for (int t = 0; t < kTaps; ++t) {
            if (x >= t && (x - t) % kStride == 0 && (x - t) / kStride < kCount) {
              multiply_add(tile.sums[(x - t) / kStride][0], value, weights[t]);
            }
          }
        }
      };
      if (present == (1u << kSpan) - 1) {
        add([](int) { return true; });
      } else {
        add([present](int x) { return __builtin_expect(present >> x & 1, 1); });
      }
    }
    tile.finish(line.finish, pixel, channel);
    tile.write(
        reinterpret_cast<char*>(static_cast<float*>(line.output) + pixel * line.output_pitch + channel),
        line.output_pitch * sizeof(float));
  }
}

template <int kTaps, int kStride>
bool convolve_fixed(const DepthwiseLine& line) {
  constexpr int kMost = 7, kFewest = 4;
  if (line.taps != kTaps || line.stride != kStride || line.dilation != 1 || line.count < kFewest)
    return false;
  // The last tile steps back to stay whole, and so does some outputs twice.
  for (int64_t pixel = 0; pixel < line.count;) {
    if (line.count - pixel > kFewest && line.count >= kMost) {
      convolve_pixels<kTaps, kStride, kMost>(line, min(pixel, line.count - kMost));
      pixel += kMost;
    } else {
      convolve_pixels<kTaps, kStride, kFewest>(line, min(pixel, line.count - kFewest));
      pixel += kFewest;
    }
  }
  return true;
}

template <class T>
void convolve(const DepthwiseLine& line) {
  bool fixed = false;
  if constexpr (std::is_same_v<T, float>) {
    fixed = convolve_fixed<3, 1>(line) || convolve_fixed<3, 2>(line) || convolve_fixed<5, 1>(line) ||
            convolve_fixed<5, 2>(line) || convolve_fixed<7, 1>(line);
  }
  convolve_any<T>(line, fixed ? line.channels / kLanes<T> * kLanes<T> : 0);
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(DepthwiseLoops,
                      {{convolve<float>, convolve<double>, convolve<uint32_t>, convolve<uint64_t>}})
