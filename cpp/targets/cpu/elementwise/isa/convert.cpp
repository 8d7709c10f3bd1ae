// Vector loops between stored and compute types, and between compute types.
#include "targets/cpu/elementwise/isa/convert.h"

#include <utility>

#include "core/formats.h"
#include "targets/cpu/machine/narrow.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

using formats::Encoding;

constexpr int kWidth = kLanes<int32_t>;
constexpr int kLargestBlockBytes = 4 * kVectorBytes;
// The longer loops fill the processor's window before its own prefetcher gets ahead: this gains a quarter.
constexpr int kPrefetchBytes = 2048;

// Less than a block goes through the same loop, padded with zeros.
[[gnu::noinline]] void convert_rest(ConvertLoop loop, int block, const void* from, size_t from_bytes,
                                    void* to, size_t to_bytes, CastMode mode) {
  alignas(kVectorBytes) char padded[kLargestBlockBytes] = {};
  alignas(kVectorBytes) char converted[kLargestBlockBytes];
  __builtin_memcpy(padded, from, from_bytes);
  loop(padded, converted, block, mode);
  __builtin_memcpy(to, converted, to_bytes);
}

// Step::apply converts Step::kBlock elements.
template <class Step>
[[gnu::flatten]] void loop(const void* from, void* to, int64_t count, CastMode mode) {
  const auto* source = static_cast<const typename Step::From*>(from);
  auto* target = static_cast<typename Step::To*>(to);
  for (; count >= Step::kBlock; count -= Step::kBlock, source += Step::kBlock, target += Step::kBlock) {
#pragma GCC unroll 4
    for (size_t line = 0; line < Step::kBlock * sizeof *source; line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const char*>(source) + kPrefetchBytes + line);
    }
    Step::apply(source, target, mode);
  }
  if (count > 0) {
    convert_rest(loop<Step>, Step::kBlock, source, count * sizeof *source, target, count * sizeof *target,
                 mode);
  }
}

template <class Byte>
SARDONYX_VECTOR_INLINE Vector<int8_t> saturate_four(const Ints (&lanes)[4]) {
  return bit_cast<Vector<int8_t>>(
      saturate<Byte>(saturate<int16_t>(lanes[0], lanes[1]), saturate<int16_t>(lanes[2], lanes[3])));
}

// Stores one whole vector of T, from lanes that lie in its unsigned range.
template <class T>
SARDONYX_VECTOR_INLINE void store_packed(T* to, const Ints (&lanes)[4 / sizeof(T)]) {
  if constexpr (sizeof(T) == 2) {
    store(to, in_order<2>(saturate<int16_t>(lanes[0] - 0x8000, lanes[1] - 0x8000) ^ INT16_MIN));
  } else {
    store(to, in_order<4>(saturate_four<uint8_t>(lanes)));
  }
}

template <DType D>
struct Decode {
  using From = typename Format<D>::Stored;
  using To = typename Format<D>::Compute;
  static constexpr int kBlock = kWidth;

  static void apply(const From* from, To* to, CastMode /*mode*/) {
    if constexpr (D == DType::Float16 && kWidensInRegisters) {
      store(to, load_float16(from));
    } else if constexpr (Format<D>::kEncoding == Encoding::Native) {
      store(to, load_extended(from));
    } else {
      store(to, formats::decode<D, Floats>(load_extended(from)));
    }
  }
};

template <class Byte>
struct ToShorts {
  using From = Byte;
  using To = int16_t;
  static constexpr int kBlock = kLanes<To>;

  static void apply(const From* from, To* to, CastMode /*mode*/) { store(to, load_extended<int16_t>(from)); }
};

template <DType D>
struct Encode {
  using From = typename Format<D>::Compute;
  using To = typename Format<D>::Stored;
  static constexpr int kVectors = 4 / sizeof(To);
  static constexpr int kBlock = kVectors * kWidth;

  static void apply(const From* from, To* to, CastMode mode) {
    Ints codes[kVectors];
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const auto lanes = load_as<Ints>(from + i * kWidth);
      if constexpr (Format<D>::kEncoding == Encoding::Native) {
        codes[i] = lanes & ((1 << Format<D>::kBits) - 1);
      } else {
        codes[i] = formats::encode<D, Floats>(lanes, mode);
      }
    }
    store_packed(to, codes);
  }
};

template <DType D>
requires(D == DType::Float16 && kWidensInRegisters) struct Encode<D> {
  using From = float;
  using To = uint16_t;
  static constexpr int kBlock = kWidth;

  static void apply(const From* from, To* to, CastMode /*mode*/) { store(to, to_float16(load(from))); }
};

// Only the rounding needs 32-bit lanes. Signs and NaNs are handled after packing, four times as many at once.
template <DType D>
requires(Format<D>::kSignBit == 0x80) struct Encode<D> {
  using F = Format<D>;
  using From = float;
  using To = uint8_t;
  static constexpr int kBlock = 4 * kWidth;

  static void apply(const From* from, To* to, CastMode mode) {
    Ints bits[4], codes[4], is_nan[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      bits[i] = load_as<Ints>(from + i * kWidth);
      const Ints magnitude = bits[i] & formats::kFloatMagnitude;
      codes[i] = formats::round_magnitude<F, Floats>(magnitude, mode);
      is_nan[i] = magnitude > formats::kFloatInfinity;
    }
    const auto signs = saturate_four<int8_t>(bits) & INT8_MIN;  // Signed saturation keeps a lane's sign.
    store(to, in_order<4>(formats::with_sign_and_nan<F>(saturate_four<uint8_t>(codes), signs,
                                                        saturate_four<int8_t>(is_nan) < 0,
                                                        splat(static_cast<int8_t>(F::kNan)))));
  }
};

// A step between compute types takes as many lanes as one vector of `Widest` has.
template <class FromType, class ToType,
          class Widest = std::conditional_t<(sizeof(FromType) > sizeof(ToType)), FromType, ToType>>
struct Bridge {
  using From = FromType;
  using To = ToType;
  static constexpr int kBlock = kLanes<Widest>;
  using Source = Vector<From, kBlock>;
};

// formats::convert_computed.
template <class To, class V>
SARDONYX_VECTOR_INLINE auto convert_computed(V v) {
  using From = LaneOf<V>;
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Range = formats::IntegerRange<To, From>;
    const auto above = v >= Range::kPastLargest;
    const auto below = v <= static_cast<From>(Range::kSmallest);
    const auto inside = (v > static_cast<From>(Range::kSmallest)) & ~above;
    const V safe = bit_cast<V>(bit_cast<decltype(inside)>(v) & inside);
    return convert_lanes<To>(safe) | (convert_lanes<To>(above) & Range::kLargest) |
           (convert_lanes<To>(below) & Range::kSmallest);
  } else {
    return convert_lanes<To>(v);
  }
}

template <class From, class To>
struct Plain : Bridge<From, To> {
  static void apply(const From* from, To* to, CastMode /*mode*/) {
    store(to, convert_computed<To>(load_as<typename Plain::Source>(from)));
  }
};

template <class From>
struct IsNonZero : Bridge<From, int32_t> {
  static void apply(const From* from, int32_t* to, CastMode /*mode*/) {
    store(to, -convert_lanes<int32_t>(load_as<typename IsNonZero::Source>(from) != 0));
  }
};

template <class From, DType D>
struct ToSubByte : Bridge<From, int32_t> {
  static void apply(const From* from, int32_t* to, CastMode /*mode*/) {
    store(to, formats::zero_outside<D>(convert_computed<int32_t>(load_as<typename ToSubByte::Source>(from))));
  }
};

// formats::round_to_odd.
template <class From>
struct RoundToOdd : Bridge<From, float, double> {
  static void apply(const From* from, float* to, CastMode /*mode*/) {
    auto lanes = load_as<typename RoundToOdd::Source>(from);
    if constexpr (std::is_integral_v<From> && sizeof(From) == 8) lanes = formats::fit_double<From>(lanes);
    const Doubles exact = convert_lanes<double>(lanes);
    const auto nearest = convert_lanes<float>(exact);
    const Doubles back = convert_lanes<double>(nearest);
    const auto overshot = ((exact < 0) & (back < exact)) | ((exact > 0) & (back > exact));
    const auto truncated =
        bit_cast<Vector<int32_t, kLanes<double>>>(nearest) + convert_lanes<int32_t>(overshot);
    store(to, truncated | (convert_lanes<int32_t>(back != exact) & 1));
  }
};

// What chooses a bridge to one dtype. `kExact` says that every source value is also a float32.
template <class From, bool kExact, DType D>
constexpr ConvertLoop bridge_to() {
  using To = typename Format<D>::Compute;
  if constexpr (D == DType::Bool) {
    return loop<IsNonZero<From>>;
  } else if constexpr (Format<D>::kEncoding == Encoding::SubByte && std::is_floating_point_v<From>) {
    return loop<ToSubByte<From, D>>;
  } else if constexpr (std::is_same_v<From, To>) {
    return nullptr;
  } else if constexpr (Format<D>::kIsNarrowFloat && !kExact) {
    return loop<RoundToOdd<From>>;
  } else {
    return loop<Plain<From, To>>;
  }
}

constexpr bool is_real(DType dtype) {
  return dtype != DType::Undefined && dtype != DType::String && dtype != DType::Complex64 &&
         dtype != DType::Complex128;
}

template <class Item>
struct PerDType {
  Item items[kDTypeCount];
};

// make.operator()<D>() for each real dtype, and null for the others.
template <class Item, class Make, int... kCodes>
constexpr PerDType<Item> tabulate(Make make, std::integer_sequence<int, kCodes...> /*codes*/) {
  const auto item = [&]<DType D>() -> Item {
    if constexpr (is_real(D)) return make.template operator()<D>();
    return nullptr;
  };
  return {{item.template operator()<static_cast<DType>(kCodes)>()...}};
}
constexpr std::make_integer_sequence<int, kDTypeCount> kAllCodes;

template <class From, bool kExact>
constexpr auto kBridgesFrom = tabulate<ConvertLoop>([]<DType D>() { return bridge_to<From, kExact, D>(); },
                                                    kAllCodes);

constexpr auto kBridges = tabulate<const ConvertLoop*>(
    []<DType D>() {
      using F = Format<D>;
      return kBridgesFrom<typename F::Compute, (!F::kIsFloat && F::kBits <= 16)>.items;
    },
    kAllCodes);

ConvertLoop bridge(DType from, DType to) {
  return kBridges.items[static_cast<int>(from)][static_cast<int>(to)];
}

ConvertLoop shortcut(DType from, DType to) {
  if (to != DType::Int16) return nullptr;
  return from == DType::UInt8  ? loop<ToShorts<uint8_t>>
         : from == DType::Int8 ? loop<ToShorts<int8_t>>
                               : nullptr;
}

template <template <DType> class Step>
constexpr auto kSteps = tabulate<ConvertLoop>(
    []<DType D>() -> ConvertLoop {
      if constexpr (Format<D>::kBits < 32) return loop<Step<D>>;
      return nullptr;
    },
    kAllCodes);

constexpr ConvertLoops all_loops() {
  ConvertLoops loops{.bridge = bridge, .shortcut = shortcut};
  for (int code = 0; code < kDTypeCount; ++code) {
    loops.widen[code] = kSteps<Decode>.items[code];
    loops.narrow[code] = kSteps<Encode>.items[code];
  }
  return loops;
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(ConvertLoops, all_loops())
