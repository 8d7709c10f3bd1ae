#include "targets/cpu/isa/winograd.h"

#include "targets/cpu/isa/tile_norms.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

// Each form has the three transforms along one axis. The weights' is the polynomial's value at each point,
// which is the cheapest; the divisors that belong to it are in the output's.

// At 0, 1, -1 and infinity.
struct FormTwo {
  static constexpr int kOutputs = 2, kSide = 4;

  SARDONYX_VECTOR_INLINE static void input(const Floats (&d)[kSide], Floats (&v)[kSide]) {
    v[0] = d[0] - d[2];
    v[1] = d[2] + d[1];
    v[2] = d[2] - d[1];
    v[3] = d[3] - d[1];
  }
  static constexpr float point(int /*pair*/) { return 1; }
  static constexpr float square(int /*pair*/) { return 1; }
  SARDONYX_VECTOR_INLINE static void output(const Floats (&m)[kSide], Floats (&y)[kOutputs]) {
    y[0] = plus(m[0], 0.5f, m[1] + m[2]);
    y[1] = plus(m[3], 0.5f, m[1] - m[2]);
  }
};

// At 0, a, -a, 1/a, -1/a and infinity, with a * a = 1/2. The usual 1 and 2 give about twice the error.
struct FormFour {
  static constexpr int kOutputs = 4, kSide = 6;
  static constexpr float kA = 0.70710678118654752f, kB = 2 * kA;

  SARDONYX_VECTOR_INLINE static void input(const Floats (&d)[kSide], Floats (&v)[kSide]) {
    const Floats even_a = plus(d[4], -2, d[2]), odd_a = plus(d[3], -2, d[1]);
    const Floats even_b = plus(d[4], -0.5f, d[2]), odd_b = plus(d[3], -0.5f, d[1]);
    v[0] = plus(d[0] + d[4], -2.5f, d[2]);
    v[1] = plus(even_a, kA, odd_a);
    v[2] = plus(even_a, -kA, odd_a);
    v[3] = plus(even_b, kB, odd_b);
    v[4] = plus(even_b, -kB, odd_b);
    v[5] = plus(d[1] + d[5], -2.5f, d[3]);
  }
  static constexpr float point(int pair) { return pair == 0 ? kA : kB; }
  static constexpr float square(int pair) { return pair == 0 ? 0.5f : 2; }
  SARDONYX_VECTOR_INLINE static void output(const Floats (&m)[kSide], Floats (&y)[kOutputs]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = plus(plus(m[0], 1 / -1.5f, even_a), 1 / 6.0f, even_b);
    y[1] = plus(odd_a * (kA / -1.5f), kB / 6, odd_b);
    y[2] = (even_b - even_a) * (1 / 3.0f);
    y[3] = plus(plus(m[5], kA / -3, odd_a), kB / 3, odd_b);
  }
};

// Returns the sum of the pixels' squares.
template <class Form, class Load>
SARDONYX_VECTOR_INLINE Floats transform_pixels(const WinogradInput& tile, float* to, const Load& load_pixel) {
  constexpr int kSide = Form::kSide;
  const int64_t pitch = tile.point_pitch;
  Floats half[kSide][kSide], squares[2] = {};
  SARDONYX_UNROLLED for (int x = 0; x < kSide; ++x) {
    Floats column[kSide], points[kSide];
    SARDONYX_UNROLLED for (int y = 0; y < kSide; ++y) {
      column[y] = load_pixel(tile.pixels[y * kSide + x]);
      multiply_add(squares[y % 2], column[y], column[y]);
    }
    Form::input(column, points);
    SARDONYX_UNROLLED for (int y = 0; y < kSide; ++y) half[y][x] = points[y];
  }
  for (int y = 0; y < kSide; ++y) {
    Floats points[kSide];
    Form::input(half[y], points);
    SARDONYX_UNROLLED for (int x = 0; x < kSide; ++x, to += pitch) store(to, points[x]);
  }
  return squares[0] + squares[1];
}

template <class Form>
bool transform_input(const WinogradInput& tile) {
  constexpr int kSide = Form::kSide, kCoresAcross = Form::kOutputs / 2, kCores = kCoresAcross * kCoresAcross;
  TileNorms<kCores> norms;
  const auto transform = [&](int64_t channel, float* to, const auto& load_pixel)
      __attribute__((always_inline)) {
    const Floats squares = transform_pixels<Form>(tile, to, load_pixel),
                 scales = load(tile.check.scales + channel);
    norms.add_to_tile(squares, scales);
    SARDONYX_UNROLLED for (int i = 0; i < kCores; ++i) {
      const float* const* core =
          tile.pixels + tile.core_rows[i / kCoresAcross] * kSide + tile.core_columns[i % kCoresAcross];
      norms.add_to_core(
          i, {load_pixel(core[0]), load_pixel(core[1]), load_pixel(core[kSide]), load_pixel(core[kSide + 1])},
          scales);
    }
  };
  float* chunk = tile.points;
  for (int64_t first = 0; first < tile.channels; first += tile.chunk, chunk += tile.chunk_pitch) {
    const int64_t end = min(first + tile.chunk, tile.channels);
    int64_t channel = first;
    for (; channel + kWidth <= end; channel += kWidth)
      transform(channel, chunk + channel - first, [&](const float* at) { return load(at + channel); });
    if (channel == end) continue;
    transform(
        channel, chunk + channel - first, [&](const float* at) __attribute__((noinline)) {
          return load_first(at + channel, end - channel);
        });
  }
  return norms.passes(tile.check);
}

// The values at a point and at its negative.
SARDONYX_VECTOR_INLINE void evaluate(const Floats (&g)[3], float point, float square, Floats& positive,
                                     Floats& negative) {
  const Floats even = plus(g[0], square, g[2]);
  positive = plus(even, point, g[1]);
  negative = plus(even, -point, g[1]);
}

template <class Form>
SARDONYX_VECTOR_INLINE void store_weight_row(const Floats (&g)[3], float* to, int64_t pitch) {
  store(to, g[0]);
  SARDONYX_UNROLLED for (int pair = 0; pair < Form::kOutputs / 2; ++pair) {
    Floats positive, negative;
    evaluate(g, Form::point(pair), Form::square(pair), positive, negative);
    store(to + (2 * pair + 1) * pitch, positive);
    store(to + (2 * pair + 2) * pitch, negative);
  }
  store(to + (Form::kSide - 1) * pitch, g[2]);
}

template <class Form, class Math, int kPair>
SARDONYX_VECTOR_INLINE void transform_weight_rows(const WinogradWeights weights) {
  constexpr int kStep = kWidth * sizeof(typename Math::Weight);
  for (int64_t i = 0; i < weights.vectors; ++i) {
    const auto tap = [&](int y, int x) {
      return Math::load_weights(weights.taps + (3 * y + x) * weights.tap_bytes + i * kStep);
    };
    Floats first[3], second[3];
    SARDONYX_UNROLLED for (int x = 0; x < 3; ++x) {
      if constexpr (kPair < 0) {
        first[x] = tap(0, x);
        second[x] = tap(2, x);
      } else {
        evaluate({tap(0, x), tap(1, x), tap(2, x)}, Form::point(kPair), Form::square(kPair), first[x],
                 second[x]);
      }
    }
    store_weight_row<Form>(first, weights.first_row + i * kWidth, weights.point_pitch);
    store_weight_row<Form>(second, weights.second_row + i * kWidth, weights.point_pitch);
  }
}

template <class Form, class Math>
void transform_weights(const WinogradWeights& weights) {
  if (weights.row == 0) return transform_weight_rows<Form, Math, -1>(weights);
  if (weights.row == 1) return transform_weight_rows<Form, Math, 0>(weights);
  if constexpr (Form::kOutputs == 4) transform_weight_rows<Form, Math, 1>(weights);
}

template <class Form>
void transform_output(const WinogradOutput& tile) {
  constexpr int kSide = Form::kSide, kOutputs = Form::kOutputs;
  const int64_t pitch = tile.point_pitch;
  for (int64_t column = 0; column < tile.columns; column += kWidth) {
    const int64_t lanes = min<int64_t>(kWidth, tile.columns - column);
    Floats half[kOutputs][kSide];
    SARDONYX_UNROLLED for (int x = 0; x < kSide; ++x) {
      Floats points[kSide], values[kOutputs];
      SARDONYX_UNROLLED for (int y = 0; y < kSide; ++y) points[y] =
          load(tile.sums + (y * kSide + x) * pitch + column);
      Form::output(points, values);
      SARDONYX_UNROLLED for (int y = 0; y < kOutputs; ++y) half[y][x] = values[y];
    }
    for (int y = 0; y < tile.rows; ++y) {
      Floats values[kOutputs];
      Form::output(half[y], values);
      float* const to = tile.output + y * tile.row_pitch + column;
      const int64_t pixel = tile.first_pixel + y * tile.pixels_per_row;
      if (tile.pixels == kOutputs && lanes == kWidth) {
        ProductTile<PlainMath<float>, kOutputs, 1> row;
        SARDONYX_UNROLLED for (int x = 0; x < kOutputs; ++x) row.sums[x][0] = values[x];
        row.finish(*tile.finish, pixel, column);
        row.write(reinterpret_cast<char*>(to), tile.pixel_pitch * sizeof(float));
        continue;
      }
      SARDONYX_UNROLLED for (int x = 0; x < kOutputs; ++x) {
        if (x >= tile.pixels) break;
        store_first(to + x * tile.pixel_pitch, finished(values[x], *tile.finish, pixel + x, column, lanes),
                    lanes);
      }
    }
  }
}

// `count` register tiles from image tile `first` on, at every point.
template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_stack(const WinogradProduct& product, int64_t first, int64_t count,
                                      int64_t prefetched, int64_t prefetch_step) {
  const int64_t row_bytes = product.width * sizeof(float);
  for (int64_t point = 0; point < product.points; ++point) {
    Prefetcher prefetcher{reinterpret_cast<const char*>(product.upcoming[point]) + prefetched, prefetch_step};
    const float* end = product.inputs + point * product.input_point_pitch + first * product.input_tile_pitch +
                       product.channels;
    char* sums = reinterpret_cast<char*>(product.sums + point * product.sum_point_pitch) + first * row_bytes;
    for (int64_t i = 0; i < count; ++i, sums += kRows * row_bytes) {
      ProductTile<PlainMath<float>, kRows, kVectors> tile;
      if (product.accumulates) {
        tile.read(sums, row_bytes);
      } else {
        tile.clear();
      }
      const float* ends[kRows];
      SARDONYX_UNROLLED for (int r = 0; r < kRows; ++r, end += product.input_tile_pitch) ends[r] = end;
      const char* weights =
          reinterpret_cast<const char*>(product.weights + point * product.weight_point_pitch);
      tile.add_segment(ends, product.channels, weights, row_bytes, 0, prefetcher);
      tile.write(sums, row_bytes);
    }
  }
}

template <int kVectors, int kRows = tile_rows<PlainMath<float>>(kVectors)>
SARDONYX_VECTOR_INLINE void multiply_stack_of_height(const WinogradProduct& product, int64_t height,
                                                     int64_t first, int64_t count, int64_t prefetched,
                                                     int64_t prefetch_step) {
  if (height == kRows) {
    if (count > 0) multiply_stack<kRows, kVectors>(product, first, count, prefetched, prefetch_step);
  } else if constexpr (kRows > 1) {
    multiply_stack_of_height<kVectors, kRows - 1>(product, height, first, count, prefetched, prefetch_step);
  }
}

template <int kVectors = PlainMath<float>::kMaxVectors>
void multiply(const WinogradProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.vectors < kVectors) return multiply<kVectors - 1>(product);
  }
  // Register tiles of two heights that differ by one.
  constexpr int kHeight = tile_rows<PlainMath<float>>(kVectors);
  const auto tiles = static_cast<uint32_t>(product.tiles);
  const uint32_t count = (tiles + kHeight - 1) / kHeight, low = tiles / count, tall = tiles % count;
  const auto touches = static_cast<uint32_t>(product.channels / min(PlainMath<float>::kUnroll, 2));
  const int64_t step =
      min<int64_t>(static_cast<uint32_t>(product.upcoming_bytes) / (count * touches + 1) + 1, kCacheLine);
  multiply_stack_of_height<kVectors>(product, low + 1, 0, tall, 0, step);
  multiply_stack_of_height<kVectors>(product, low, tall * (low + 1), count - tall, tall * touches * step,
                                     step);
}

template <class Form, bool kNarrow = kWidensInRegisters>
constexpr WinogradForm form() {
  WinogradForm loops{
      transform_input<Form>, {transform_weights<Form, PlainMath<float>>}, transform_output<Form>};
  if constexpr (kNarrow) {
    loops.transform_weights[1] = transform_weights<Form, BFloat16Math>;
    loops.transform_weights[2] = transform_weights<Form, Float16Math>;
  }
  return loops;
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(WinogradLoops, {form<FormTwo>(), form<FormFour>(), multiply<>})
