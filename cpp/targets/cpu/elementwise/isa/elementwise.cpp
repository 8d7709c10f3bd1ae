// The scalar functions of core/scalar.h over tiles: on whole vectors where that pays, else one by one.
#include "targets/cpu/elementwise/isa/elementwise.h"

#include <utility>

#include "core/scalar.h"
#include "targets/cpu/compute_types.h"
#include "targets/cpu/elementwise/isa/math.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

using enum ScalarOp;

constexpr bool is_comparison(ScalarOp op) { return op >= Equal && op <= LessEqual; }

template <ScalarOp op, class T>
constexpr bool has_vector_form() {
  if (op == Remainder || op == Modulo || op == Random || op == Denominator) return false;
  if (std::is_same_v<T, float>) return true;
  if (op == Sqrt) return true;
  if (op == Divide) return std::is_same_v<T, double> || std::is_same_v<T, int32_t>;
  return op != Power && !(op >= Floor && op <= Gelu);
}

template <ScalarOp op, class V>
SARDONYX_VECTOR_INLINE V apply(V x) {
  using T = LaneOf<V>;
  if constexpr (op == Negate) return -x;
  if constexpr (op == Sign) return x > 0 ? splat<T>(1) : x == 0 ? V{} : is_nan(x) ? x : splat(T(-1));
  if constexpr (std::is_integral_v<T>) {
    using Unsigned = Vector<std::make_unsigned_t<T>>;
    if constexpr (op == Abs) return x < 0 ? bit_cast<V>(-bit_cast<Unsigned>(x)) : x;
    if constexpr (op == Not) return ~x;
  } else if constexpr (std::is_same_v<T, double>) {
    if constexpr (op == Abs) return bit_cast<V>(bit_cast<Vector<int64_t>>(x) & INT64_MAX);
    if constexpr (op == Sqrt) {
      SARDONYX_UNROLLED for (int i = 0; i < kLanesOf<V>; ++i) x[i] = __builtin_sqrt(x[i]);
      return x;
    }
  } else {
    if constexpr (op == Abs) return abs(x);
    if constexpr (op == Floor) return round(x) > x ? round(x) - 1.0f : round(x);
    if constexpr (op == Ceil) return -apply<Floor>(-x);
    if constexpr (op == Truncate) return times_sign(apply<Floor>(abs(x)), x);
    if constexpr (op == Sqrt) return sqrt(x);
    if constexpr (op == Exp) return exp(x);
    if constexpr (op == Expm1) return expm1(x);
    if constexpr (op == Log) return log(x);
    if constexpr (op == Log1p) return log1p(x);
    if constexpr (op == Sin) return sin(x);
    if constexpr (op == Cos) return cos(x);
    if constexpr (op == Tan) return sin(x) / cos(x);
    if constexpr (op == Asin) return asin(x);
    if constexpr (op == Acos) return acos(x);
    if constexpr (op == Atan) return atan(x);
    if constexpr (op == Sinh) return sinh(x);
    if constexpr (op == Cosh) return cosh(x);
    if constexpr (op == Tanh) return tanh(x);
    if constexpr (op == Asinh) return asinh(x);
    if constexpr (op == Acosh) return acosh(x);
    if constexpr (op == Atanh) return atanh(x);
    if constexpr (op == Erf) return erf(x);
    if constexpr (op == Gelu) return gelu(x);
  }
}

// A double holds the quotient of two int32s closely enough to truncate it exactly.
SARDONYX_VECTOR_INLINE Ints divide(Ints a, Ints b) {
  const Ints special = (b == 0) | (b == -1);
  const auto quotient = convert_lanes<double>(special ? Ints{} : a) / convert_lanes<double>(b | special);
  return b == -1 ? bit_cast<Ints>(-bit_cast<UInts>(a)) : convert_lanes<int32_t>(quotient);
}

template <ScalarOp op, class V>
SARDONYX_VECTOR_INLINE auto apply(V a, V b) {
  using T = LaneOf<V>;
  if constexpr (op == Add) return a + b;
  if constexpr (op == Subtract) return a - b;
  if constexpr (op == Multiply) return a * b;
  if constexpr (op == Divide && std::is_integral_v<T>) return divide(a, b);
  if constexpr (op == Divide && !std::is_integral_v<T>) return a / b;
  if constexpr (op == Power) return power(a, b);
  if constexpr (op == Minimum) return minimum(a, b);
  if constexpr (op == Maximum) return maximum(a, b);
  if constexpr (op == And) return a & b;
  if constexpr (op == Or) return a | b;
  if constexpr (op == Xor) return a ^ b;
  if constexpr (op == ShiftLeft || op == ShiftRight) {
    constexpr T kTop = 8 * sizeof(T) - 1;
    const auto inside = (b & ~kTop) == 0;
    if constexpr (op == ShiftLeft) return inside ? a << (b & kTop) : V{};
    if constexpr (op == ShiftRight) return inside ? a >> (b & kTop) : a >> kTop >> 1;
  }
  if constexpr (op == Equal) return convert_lanes<int32_t>(a == b) & 1;
  if constexpr (op == Less) return convert_lanes<int32_t>(a < b) & 1;
  if constexpr (op == LessEqual) return convert_lanes<int32_t>(a <= b) & 1;
}

// Walks along one row of a tile. A repeated element is spread over one vector, which every step then reads.
template <class T, int N>
class Row {
 public:
  SARDONYX_VECTOR_INLINE Row(const TileView& view, int64_t row, void* spread)
      : data_(view.data + row * view.pitch), width_(view.repeats ? 0 : sizeof(T)) {
    if (!view.repeats) return;
    store(spread, splat<T, N>(load_as<T>(data_)));
    data_ = static_cast<const std::byte*>(spread);
  }
  SARDONYX_VECTOR_INLINE Vector<T, N> operator*() const { return load_as<Vector<T, N>>(data_); }
  SARDONYX_VECTOR_INLINE void skip(int64_t count) { data_ += count * width_; }

 private:
  const std::byte* data_;
  int64_t width_;
};

// Any byte but zero is true.
using StoredBool = char;

template <ScalarOp op, class T, int N = kLanes<T>>
void vector_loop(const TileView* arguments, std::byte* result, int64_t pitch, int64_t rows, int64_t columns) {
  if constexpr (N > kLanes<float>) {
    if (columns < N) return vector_loop<op, T, kLanes<float>>(arguments, result, pitch, rows, columns);
  }
  constexpr int kWidth = is_comparison(op) ? sizeof(int32_t) : sizeof(T);
  alignas(kVectorBytes) T spread[3][N];
  const TileView a = arguments[0], b = arguments[op < Add ? 0 : 1], c = arguments[op == Select ? 2 : 0];
  for (int64_t row = 0; row < rows; ++row) {
    Row<std::conditional_t<op == Select, int32_t, T>, N> x(a, row, spread[0]);
    Row<T, N> y(b, row, spread[1]), z(c, row, spread[2]);
    std::byte* to = result + row * pitch;
    const auto skip = [&](int64_t count) {
      x.skip(count);
      y.skip(count);
      z.skip(count);
      to += count * kWidth;
    };
    // Whole vectors, and then one that ends with the row.
    for (int64_t vectors = columns / N, rest = columns % N; vectors > 0; vectors = rest > 0, rest = 0) {
      for (; vectors > 0; --vectors, skip(N)) {
        if constexpr (op == Select) {
          store(to, convert_lanes<std::make_signed_t<T>>(*x) == 0 ? *z : *y);
        } else if constexpr (std::is_same_v<T, StoredBool>) {
          store(to, (op == Not ? *x == 0 : apply < op == Not ? And : op > (*x != 0, *y != 0)) & 1);
        } else if constexpr (op < Add) {
          store(to, apply<op>(*x));
        } else {
          store(to, apply<op>(*x, *y));
        }
      }
      if (rest > 0) skip(rest - N);
    }
  }
}

template <ScalarOp op, class T>
void scalar_loop(const TileView* arguments, std::byte* result, int64_t pitch, int64_t rows, int64_t columns) {
  const TileView a = arguments[0], b = arguments[op < Add ? 0 : 1];
  const int64_t step_a = a.repeats ? 0 : sizeof(T), step_b = b.repeats ? 0 : sizeof(T);
  for (int64_t row = 0; row < rows; ++row, result += pitch) {
    for (int64_t i = 0; i < columns; ++i) {
      const T x = load_as<T>(a.data + row * a.pitch + i * step_a);
      if constexpr (op < Add) {
        store(result + i * sizeof(T), apply_scalar<op>(x));
      } else {
        store(result + i * sizeof(T), apply_scalar<op>(x, load_as<T>(b.data + row * b.pitch + i * step_b)));
      }
    }
  }
}

// Functions that give the same bits with and without a sign share the unsigned loop, where they wrap.
constexpr bool ignores_sign(ScalarOp op) {
  return op == Negate || op == Not || (op >= Add && op <= Multiply) || (op >= And && op <= ShiftLeft) ||
         op == Equal || op == Random;
}

template <ScalarOp op, class T>
constexpr TileLoop loop_for() {
  constexpr bool kFloat = std::is_floating_point_v<T>;
  if constexpr (op == Select) {
    return vector_loop<op, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  } else if constexpr (!has_scalar_function(op, kFloat) || (!kFloat && op >= Floor && op <= Truncate)) {
    return nullptr;
  } else if constexpr (!kFloat && std::is_signed_v<T> && ignores_sign(op)) {
    return loop_for<op, std::make_unsigned_t<T>>();
  } else if constexpr (std::is_same_v<T, float> && ((op >= Add && op <= Divide) || op == Minimum ||
                                                    op == Maximum || op == Round || op == Sigmoid)) {
    return nullptr;  // the links of isa/chain.h
  } else if constexpr (has_vector_form<op, T>()) {
    return vector_loop<op, T>;
  } else {
    return scalar_loop<op, T>;
  }
}

template <class T, int... kOps>
TileLoop find_for(ScalarOp op, std::integer_sequence<int, kOps...>) {
  static constexpr TileLoop kLoops[] = {loop_for<static_cast<ScalarOp>(kOps), T>()...};
  return kLoops[static_cast<int>(op)];
}

template <class T>
TileLoop find_stored(ScalarOp op) {
  using Bits = std::conditional_t<std::is_same_v<T, StoredBool>, T, std::make_unsigned_t<T>>;
  if constexpr (!std::is_same_v<T, StoredBool>) {
    if (op == Add || op == Subtract) return op == Add ? vector_loop<Add, Bits> : vector_loop<Subtract, Bits>;
    if (op == Minimum || op == Maximum)
      return op == Minimum ? vector_loop<Minimum, T> : vector_loop<Maximum, T>;
  }
  if (op == And || op == Or) return op == And ? vector_loop<And, Bits> : vector_loop<Or, Bits>;
  return op == Xor ? vector_loop<Xor, Bits> : op == Not ? vector_loop<Not, Bits> : nullptr;
}

TileLoop find_narrow(ScalarOp op, DType dtype) {
  switch (dtype) {
    case DType::Bool: return find_stored<StoredBool>(op);
    case DType::UInt8: return find_stored<uint8_t>(op);
    case DType::Int8: return find_stored<int8_t>(op);
    case DType::UInt16: return find_stored<uint16_t>(op);
    case DType::Int16: return find_stored<int16_t>(op);
    default: return nullptr;
  }
}

TileLoop find(ScalarOp op, DType compute) {
  constexpr auto kOps = std::make_integer_sequence<int, static_cast<int>(Select) + 1>();
  return with_compute_type(compute, [&]<class T>() { return find_for<T>(op, kOps); });
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(ElementwiseLoops, {kLanes<float>, find, find_narrow})
