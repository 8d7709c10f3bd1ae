#include "targets/cpu/conv/isa/square_winograd.h"

#include "targets/cpu/conv/isa/tile_norms.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

constexpr int kWidth = kLanes<float>;

// Each form has the three transforms along one axis. The weights' is the polynomial's value at each point,
// which is the cheapest; the divisors that belong to it are in the output's.

// At 0, 1, -1 and infinity.
template <class In, class Sum>
struct FormTwo {
  using Input = In;
  using Output = Sum;
  static constexpr int kOutputs = 2, kSide = 4;

  SARDONYX_VECTOR_INLINE static void input(const In (&d)[kSide], In (&v)[kSide]) {
    v[0] = d[0] - d[2];
    v[1] = d[2] + d[1];
    v[2] = d[2] - d[1];
    v[3] = d[3] - d[1];
  }
  SARDONYX_VECTOR_INLINE static void weights(const In (&g)[3], In (&u)[kSide]) {
    u[0] = g[0];
    u[1] = g[0] + g[2] + g[1];
    u[2] = g[0] + g[2] - g[1];
    u[3] = g[2];
  }
  // Integers are left twice too large along each axis.
  SARDONYX_VECTOR_INLINE static void output(const Sum (&m)[kSide], Sum (&y)[kOutputs]) {
    if constexpr (std::is_same_v<Sum, Floats>) {
      y[0] = plus(m[0], 0.5f, m[1] + m[2]);
      y[1] = plus(m[3], 0.5f, m[1] - m[2]);
    } else {
      y[0] = m[0] + m[0] + m[1] + m[2];
      y[1] = m[3] + m[3] + m[1] - m[2];
    }
  }
};

// At 0, a, -a, 1/a, -1/a and infinity, with a * a = 1/2. The usual 1 and 2 give about twice the error.
struct FormFour {
  using Input = Floats;
  using Output = Floats;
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
  SARDONYX_VECTOR_INLINE static void weights(const Floats (&g)[3], Floats (&u)[kSide]) {
    const Floats even_a = plus(g[0], 0.5f, g[2]), even_b = plus(g[0], 2, g[2]);
    u[0] = g[0];
    u[1] = plus(even_a, kA, g[1]);
    u[2] = plus(even_a, -kA, g[1]);
    u[3] = plus(even_b, kB, g[1]);
    u[4] = plus(even_b, -kB, g[1]);
    u[5] = g[2];
  }
  SARDONYX_VECTOR_INLINE static void output(const Floats (&m)[kSide], Floats (&y)[kOutputs]) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = plus(plus(m[0], 1 / -1.5f, even_a), 1 / 6.0f, even_b);
    y[1] = plus(odd_a * (kA / -1.5f), kB / 6, odd_b);
    y[2] = (even_b - even_a) * (1 / 3.0f);
    y[3] = plus(plus(m[5], kA / -3, odd_a), kB / 3, odd_b);
  }
};

// At 0, 1, -1, 2, -2 and infinity. Factors of up to 255 in size grow to at most 25,500.
struct IntegerFormFour {
  using Input = Vector<int16_t>;
  using Output = UInts;
  static constexpr int kOutputs = 4, kSide = 6;

  SARDONYX_VECTOR_INLINE static void input(const Input (&d)[kSide], Input (&v)[kSide]) {
    const Input even_a = d[4] - d[2] * 4, odd_a = d[3] - d[1] * 4, even_b = d[4] - d[2], odd_b = d[3] - d[1];
    v[0] = (d[0] - d[2]) * 4 + even_b;
    v[1] = even_a + odd_a;
    v[2] = even_a - odd_a;
    v[3] = even_b + odd_b * 2;
    v[4] = even_b - odd_b * 2;
    v[5] = d[5] - d[3] - odd_b * 4;
  }
  SARDONYX_VECTOR_INLINE static void weights(const Input (&g)[3], Input (&u)[kSide]) {
    const Input even_a = g[0] + g[2], even_b = g[0] + g[2] * 4;
    u[0] = g[0];
    u[1] = even_a + g[1];
    u[2] = even_a - g[1];
    u[3] = even_b + g[1] * 2;
    u[4] = even_b - g[1] * 2;
    u[5] = g[2];
  }
  // 24 times too large along each axis.
  SARDONYX_VECTOR_INLINE static void output(const UInts (&m)[kSide], UInts (&y)[kOutputs]) {
    const UInts even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] * 6 - even_a * 4 + even_b;
    y[1] = odd_b * 2 - odd_a * 4;
    y[2] = (even_b - even_a) * 4;
    y[3] = (m[5] * 6 + odd_b * 2 - odd_a) * 4;
  }
};

// Sums wrap, so an odd factor can be taken off exactly, and a power of two only if the result had room for
// it.
template <int kOutputs>
SARDONYX_VECTOR_INLINE Floats result_of(UInts scaled) {
  constexpr uint32_t kNinth = 0x38e38e39;  // modulo 2^32
  return bit_cast<Floats>(bit_cast<Ints>(kOutputs == 2 ? scaled : scaled * kNinth) >> spare_bits(kOutputs));
}
template <int kOutputs>
SARDONYX_VECTOR_INLINE Floats result_of(Floats sum) {
  return sum;
}

template <class Form>
constexpr bool kIsExact = !std::is_same_v<typename Form::Input, Floats>;

// The row of points that lies in this place.
template <class Form>
constexpr int row_at(int place) {
  return place == 0 ? 0 : place == 1 ? Form::kSide - 1 : place - 1;
}

// Returns the sum of the pixels' squares.
template <class Form, class Load>
SARDONYX_VECTOR_INLINE Floats transform_pixels(const SquareInput& tile, float* to, const Load& load_pixel) {
  constexpr int kSide = Form::kSide;
  const int64_t pitch = tile.point_pitch;
  using In = typename Form::Input;
  In half[kSide][kSide];
  Floats squares[2] = {};
  SARDONYX_UNROLLED for (int x = 0; x < kSide; ++x) {
    In column[kSide], points[kSide];
    SARDONYX_UNROLLED for (int y = 0; y < kSide; ++y) {
      column[y] = bit_cast<In>(load_pixel(tile.pixels[y * kSide + x]));
      if constexpr (!kIsExact<Form>) multiply_add(squares[y % 2], column[y], column[y]);
    }
    Form::input(column, points);
    SARDONYX_UNROLLED for (int y = 0; y < kSide; ++y) half[y][x] = points[row_at<Form>(y)];
  }
  for (int y = 0; y < kSide; ++y) {
    In points[kSide];
    Form::input(half[y], points);
    SARDONYX_UNROLLED for (int x = 0; x < kSide; ++x, to += pitch) store(to, points[x]);
  }
  return squares[0] + squares[1];
}

template <class Form>
bool transform_input(const SquareInput& tile) {
  constexpr int kSide = Form::kSide, kCoresAcross = Form::kOutputs / 2, kCores = kCoresAcross * kCoresAcross;
  TileNorms<kCores> norms;
  const auto transform = [&](int64_t channel, float* to, const auto& load_pixel)
      __attribute__((always_inline)) {
    const Floats squares = transform_pixels<Form>(tile, to, load_pixel);
    if (kIsExact<Form>) return;
    const Floats scales = load(tile.check.scales + channel);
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
  return kIsExact<Form> || norms.passes(tile.check);
}

template <class Form, class Math, int kPair>
SARDONYX_VECTOR_INLINE void transform_weight_rows(const SquareWeights weights) {
  using In = typename Form::Input;
  constexpr int kSide = Form::kSide, kStep = kWidth * sizeof(typename Math::Weight);
  for (int64_t i = 0; i < weights.vectors; ++i) {
    const auto tap = [&](int y, int x) {
      return bit_cast<In>(Math::load_weights(weights.taps + (3 * y + x) * weights.tap_bytes + i * kStep));
    };
    In rows[2][3], points[kSide];
    SARDONYX_UNROLLED for (int x = 0; x < 3; ++x) {
      Form::weights({tap(0, x), tap(1, x), tap(2, x)}, points);
      SARDONYX_UNROLLED for (int r = 0; r < 2; ++r) rows[r][x] = points[row_at<Form>(2 * kPair + r)];
    }
    float* to = weights.points + i * kWidth;
    SARDONYX_UNROLLED for (const auto& row : rows) {
      Form::weights(row, points);
      SARDONYX_UNROLLED for (int x = 0; x < kSide; ++x, to += weights.point_pitch) store(to, points[x]);
    }
  }
}

template <class Form, class Math>
void transform_weights(const SquareWeights& weights) {
  if (weights.pair == 0) return transform_weight_rows<Form, Math, 0>(weights);
  if (weights.pair == 1) return transform_weight_rows<Form, Math, 1>(weights);
  if constexpr (Form::kOutputs == 4) transform_weight_rows<Form, Math, 2>(weights);
}

template <class Form>
void transform_output(const SquareOutput& tile) {
  using Sum = typename Form::Output;
  constexpr int kSide = Form::kSide, kOutputs = Form::kOutputs;
  const int64_t pitch = tile.point_pitch;
  for (int64_t column = 0; column < tile.columns; column += kWidth) {
    const int64_t lanes = min<int64_t>(kWidth, tile.columns - column);
    Sum half[kOutputs][kSide];
    SARDONYX_UNROLLED for (int x = 0; x < kSide; ++x) {
      Sum points[kSide], values[kOutputs];
      SARDONYX_UNROLLED for (int y = 0; y < kSide; ++y) {
        points[row_at<Form>(y)] = load_as<Sum>(tile.sums + (y * kSide + x) * pitch + column);
      }
      Form::output(points, values);
      SARDONYX_UNROLLED for (int y = 0; y < kOutputs; ++y) half[y][x] = values[y];
    }
    for (int y = 0; y < tile.rows; ++y) {
      Sum values[kOutputs];
      Form::output(half[y], values);
      RegisterTile<PlainMath<float>, kOutputs, 1> row;
      SARDONYX_UNROLLED for (int x = 0; x < kOutputs; ++x) row.sums[x][0] = result_of<kOutputs>(values[x]);
      float* const to = tile.output + y * tile.row_pitch + column;
      const int64_t pixel = tile.first_pixel + y * tile.pixels_per_row;
      if (tile.pixels == kOutputs && lanes == kWidth) {
        row.apply(*tile.epilogue, pixel, column);
        row.write(reinterpret_cast<char*>(to), tile.pixel_pitch * sizeof(float));
        continue;
      }
      SARDONYX_UNROLLED for (int x = 0; x < kOutputs; ++x) {
        if (x >= tile.pixels) break;
        store_first(to + x * tile.pixel_pitch,
                    finished(row.sums[x][0], *tile.epilogue, pixel + x, column, lanes), lanes);
      }
    }
  }
}

template <class Form>
constexpr SquareLoops form() {
  SquareLoops loops{
      transform_input<Form>, {transform_weights<Form, PlainMath<float>>}, transform_output<Form>};
  if constexpr (kWidensInRegisters && kIsExact<Form>) {
    loops.transform_weights[1] = transform_weights<Form, Int8PairMath>;
  } else if constexpr (kWidensInRegisters) {
    loops.transform_weights[1] = transform_weights<Form, BFloat16Math>;
    loops.transform_weights[2] = transform_weights<Form, Float16Math>;
  }
  return loops;
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(SquareWinogradLoops,
                      {{{form<FormTwo<Floats, Floats>>(), form<FormFour>()},
                        {form<FormTwo<Vector<int16_t>, UInts>>(), form<IntegerFormFour>()}}})
