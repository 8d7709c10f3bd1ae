// Interprets a chain once for every few vectors, which costs less than a trip through L1 for every link.
#include "targets/cpu/elementwise/isa/chain.h"

#include "targets/cpu/elementwise/isa/math.h"
#include "targets/cpu/elementwise/isa/quantize.h"
#include "targets/cpu/machine/narrow.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// A block has too many instructions for the processor to reach the next one's loads in time.
constexpr int kPrefetchBytes = 2048;
constexpr int kBlock = Chain::kBlock;
constexpr DType kWide = DType::Undefined;

// Truncates and clamps. NaN gives 0.
SARDONYX_VECTOR_INLINE Ints to_integer(Floats x) {
#if defined(__aarch64__)
  return vcvtq_s32_f32(x);
#elif defined(__x86_64__)
  return (bit_cast<Ints>(SARDONYX_X86(cvttps_epi32)(x)) ^ (x >= 0x1p31f)) & ~is_nan(x);
#else
  return convert_lanes<int32_t>(x < 0x1p31f ? max(x, splat(-0x1p31f)) : Floats{}) |
         ((x >= 0x1p31f) & INT32_MAX);
#endif
}

SARDONYX_VECTOR_INLINE Ints to_low_bits(Floats x) {
#if defined(__x86_64__)
  return bit_cast<Ints>(SARDONYX_X86(cvttps_epi32)(x));  // NaN sets only the top bit
#else
  return to_integer(x);
#endif
}

// Leaves each bfloat16 in the upper half of its lane.
template <int kVectors>
SARDONYX_VECTOR_INLINE void carry_into_bfloat16(Floats (&x)[kVectors]) {
  constexpr uint32_t kQuietBit = 1 << 22;
  Floats sum = x[0];  // a cheap test, which opposite infinities fail too
  SARDONYX_UNROLLED for (int i = 1; i < kVectors; ++i) sum += x[i];
  if (any(is_nan(sum))) [[unlikely]] {
    SARDONYX_UNROLLED for (Floats& v : x) v =
        is_nan(v) ? from_bits((bits_of(v) | kQuietBit) & 0xffff0000) : v;
  }
  SARDONYX_UNROLLED for (Floats& v : x) v = from_bits(bits_of(v) + 0x7fff + (bits_of(v) >> 16 & 1));
}

// With one test for all, since a branch for each would spill the others.
template <int kVectors>
SARDONYX_VECTOR_INLINE void sigmoids(Floats (&x)[kVectors]) {
  Floats largest{};
  SARDONYX_UNROLLED for (const Floats v : x) largest = max(largest, abs(v));
  if (kVectors > 1 && !any(largest > kExpRange)) [[likely]] {
    SARDONYX_UNROLLED for (Floats& v : x) v = near_sigmoid(v);
  } else {
    SARDONYX_UNROLLED for (Floats& v : x) v = sigmoid(v);
  }
}

// In size. NaN is not.
template <int kVectors>
SARDONYX_VECTOR_INLINE bool are_below(const Floats (&x)[kVectors], float limit) {
  Floats squares[2] = {};
  SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) squares[i % 2] = fma(x[i], x[i], squares[i % 2]);
  return !any(!(squares[0] + squares[1] < limit * limit));
}

// In the low bits, for any x.
SARDONYX_VECTOR_INLINE UInts codes_of(Floats x, const Quantizer& how) {
  Floats quotient[] = {x / how.divisor};
  round_to_codes(quotient, how);
  return is_nan(x) ? splat<uint32_t>(how.nan_code) : bits_of(quotient[0]) + how.zero_point;
}

// Vectors that follow one another along a row, or that lie one below the other.
template <int kVectors, bool kDown>
class Block {
 public:
  SARDONYX_VECTOR_INLINE Block(int64_t row, int64_t column) : row_(row), column_(column) {}

  SARDONYX_VECTOR_INLINE void start(const TileView& view, DType narrow, const Dequantizer& codes = {}) {
    read<(kVectors > 1)>(view, narrow, codes, x_);
  }

  SARDONYX_VECTOR_INLINE void follow(Link link, const TileView& operand, DType narrow,
                                     const Dequantizer& codes = {}) {
    using F = Floats;
    F staged[kVectors];
    Cursor<const std::byte> from = at<4>(operand.data, operand.pitch);
    bool is_number = operand.repeats;
    if (narrow != kWide || (kDown && is_number && operand.pitch != 0)) [[unlikely]] {
      read<false>(operand, narrow, codes, staged);
      from = {reinterpret_cast<std::byte*>(staged), kVectorBytes};
      is_number = false;
    }
    const auto apply = [&](auto function) __attribute__((always_inline)) {
      if (is_number) {
        const F a = splat(load_as<float>(operand.data + row_ * operand.pitch));
        SARDONYX_UNROLLED for (F& v : x_) v = function(v, a);
      } else {
        SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) x_[i] = function(x_[i], load_as<F>(from[i]));
      }
    };
    const auto each = [&](auto function) __attribute__((always_inline)) {
      SARDONYX_UNROLLED for (F& v : x_) v = bit_cast<F>(function(v));
    };
    switch (link) {
      case Link::Add: apply([](F v, F a) { return v + a; }); break;
      case Link::Multiply: apply([](F v, F a) { return v * a; }); break;
      case Link::Subtract: apply([](F v, F a) { return v - a; }); break;
      case Link::SubtractFrom: apply([](F v, F a) { return a - v; }); break;
      case Link::Divide: apply([](F v, F a) { return v / a; }); break;
      case Link::SubtractIntegers: apply([](F v, F a) { return from_bits(bits_of(v) - bits_of(a)); }); break;
      case Link::Minimum: apply([](F v, F a) { return minimum(v, a); }); break;
      case Link::Maximum: apply([](F v, F a) { return maximum(v, a); }); break;
      case Link::AtMost: apply([](F v, F a) { return min(v, a); }); break;
      case Link::AtLeast: apply([](F v, F a) { return max(v, a); }); break;
      case Link::ScaleNegative: apply([](F v, F a) { return v < 0 ? v * a : v; }); break;
      case Link::Round: each([](F v) { return round(v); }); break;
      case Link::Sigmoid: sigmoids(x_); break;
      case Link::FromInteger: each([](F v) { return convert_lanes<float>(bit_cast<Ints>(v)); }); break;
      case Link::ToInteger: each([](F v) { return to_integer(v); }); break;
      case Link::ToLowBits: each([](F v) { return to_low_bits(v); }); break;
      case Link::ToBFloat16:
        carry_into_bfloat16(x_);
        each([](F v) { return bits_of(v) & 0xffff0000; });
        break;
      case Link::ToFloat16:
        each([](F v) {
          const Halves narrow = to_float16(v);
          return load_float16(&narrow);
        });
        break;
      default: __builtin_unreachable();
    }
  }

  SARDONYX_VECTOR_INLINE void finish(DType narrow, std::byte* result, int64_t pitch,
                                     const Quantizer& codes = {}) {
    const auto write_as = [&](auto encode) __attribute__((always_inline)) {
      const Cursor<std::byte> to = at<sizeof(encode(x_[0])) / kLanes<float>>(result, pitch);
      SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) store(to[i], encode(x_[i]));
    };
    if (narrow == kWide) return write_as([](Floats v) { return v; });
    if (narrow == DType::Float16 && kWidensInRegisters)
      return write_as([](Floats v) { return to_float16(v); });
    if (narrow == DType::BFloat16) {
      carry_into_bfloat16(x_);
      return write_as([](Floats v) { return part_of_lanes<uint16_t, 1>(bits_of(v)); });
    }
    if (codes.divisor == 0) return write_as([](Floats v) { return part_of_lanes<uint8_t>(bits_of(v)); });
    if constexpr (kVectors == kBlock) {
      if (const Quantizer how = codes; are_below(x_, 0x1p30f * how.divisor)) [[likely]] {
        divide(x_, how);
        constexpr int kAcross = kDown ? 1 : kVectors;
        return store_codes<kAcross>(x_, how, reinterpret_cast<uint8_t*>(at<1>(result, pitch).data), pitch);
      }
    }
    write_as([&](Floats v) { return part_of_lanes<uint8_t>(codes_of(v, codes)); });
  }

 private:
  template <class Byte>
  struct Cursor {
    Byte* data;
    int64_t step;
    SARDONYX_VECTOR_INLINE Byte* operator[](int vector) const { return data + vector * step; }
  };

  template <int kWidth, class Byte>
  SARDONYX_VECTOR_INLINE Cursor<Byte> at(Byte* data, int64_t pitch) const {
    return {data + row_ * pitch + column_ * kWidth, kDown ? pitch : kLanes<float> * kWidth};
  }

  template <bool kPrefetches>
  SARDONYX_VECTOR_INLINE void read(const TileView& view, DType narrow, const Dequantizer& codes,
                                   Floats (&x)[kVectors]) const {
    const auto read_as = [&]<class T>(T, auto widen) __attribute__((always_inline)) {
      if (view.repeats) {
        SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) {
          const auto spread = splat(load_as<T>(view.data + (row_ + kDown * i) * view.pitch));
          x[i] = bit_cast<Floats>(widen(reinterpret_cast<const T*>(&spread)));
        }
        return;
      }
      const Cursor<const std::byte> from = at<sizeof(T)>(view.data, view.pitch);
      SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) {
        if (kPrefetches && !kDown && i * kLanes<float> * sizeof(T) % kCacheLine == 0)
          __builtin_prefetch(from[i] + kPrefetchBytes);
        x[i] = bit_cast<Floats>(widen(reinterpret_cast<const T*>(from[i])));
      }
    };
    if (narrow == kWide) return read_as(uint32_t{}, [](auto* from) { return load(from); });
    if (narrow == DType::BFloat16) return read_as(uint16_t{}, [](auto* from) { return load_bfloat16(from); });
    if (narrow == DType::Float16 && kWidensInRegisters)
      return read_as(uint16_t{}, [](auto* from) { return load_float16(from); });
    const auto read_bytes = [&](auto widen) __attribute__((always_inline)) {
      narrow == DType::UInt8 ? read_as(uint8_t{}, widen) : read_as(int8_t{}, widen);
    };
    if (codes.scale == 0) return read_bytes([](auto* from) { return load_extended(from); });
    read_bytes([codes](auto* from) {
      return (convert_lanes<float>(load_extended(from)) - codes.zero_point) * codes.scale;
    });
  }

  int64_t row_, column_;
  Floats x_[kVectors];
};

template <bool kNarrow, int kVectors, bool kDown = false>
SARDONYX_VECTOR_INLINE void interpret_block(const Chain& chain, const TileView* arguments, std::byte* result,
                                            int64_t pitch, int64_t row, int64_t column) {
  Block<kVectors, kDown> block(row, column);
  const auto given = [](DType narrow) { return kNarrow ? narrow : kWide; };
  block.start(arguments[0], given(chain.narrow[0]), chain.dequantizers[0]);
  for (int64_t i = 0; i < chain.count; ++i)
    block.follow(chain.links[i], arguments[i + 1], given(chain.narrow[i + 1]), chain.dequantizers[i + 1]);
  block.finish(given(chain.narrow_result), result, pitch, chain.quantizer);
}

// Without kNarrow, all its arguments and its result are wide.
template <bool kNarrow>
[[gnu::flatten, gnu::noinline]] void interpret(const Chain& chain, const TileView* arguments,
                                               std::byte* result, int64_t pitch, int64_t rows,
                                               int64_t columns) {
  constexpr int64_t kStep = kLanes<float>;
  const int64_t whole = columns - columns % (kBlock * kStep), last = columns - kStep;
  // What is left of each row goes down the rows, as far as they fill blocks.
  const int64_t stacked = rows - rows % kBlock;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t i = 0;
    for (; i < whole; i += kBlock * kStep)
      interpret_block<kNarrow, kBlock>(chain, arguments, result, pitch, row, i);
    if (row < stacked) {
      for (; row % kBlock == 0 && i < columns; i += kStep)
        interpret_block<kNarrow, kBlock, true>(chain, arguments, result, pitch, row, min(i, last));
      continue;
    }
    for (; i + 3 * kStep <= columns; i += 3 * kStep)
      interpret_block<kNarrow, 3>(chain, arguments, result, pitch, row, i);
    for (; i < columns; i += kStep)
      interpret_block<kNarrow, 1>(chain, arguments, result, pitch, row, min(i, last));
  }
}

ChainLoop interpreter_for(const Chain& chain) {
  bool is_narrow = chain.narrow_result != kWide;
  for (int i = 0; i <= chain.count; ++i) is_narrow |= chain.narrow[i] != kWide;
  return is_narrow ? interpret<true> : interpret<false>;
}

// The same code with nothing left to interpret, if just the arguments in the mask `kNumbers` are one number,
// or those in one of the others.
template <ChainForm kChain, unsigned kNumbers = 0, unsigned... kOthers>
[[gnu::flatten]] void run_known(const Chain& chain, const TileView* arguments, std::byte* result,
                                int64_t pitch, int64_t rows, int64_t columns) {
  TileView views[1 + kChain.count];
  float numbers[1 + kChain.count];  // which no store can change
  SARDONYX_UNROLLED for (int i = 0; i <= kChain.count; ++i) {
    const bool is_number = kNumbers >> i & 1;
    if (arguments[i].repeats != is_number || (is_number && arguments[i].pitch != 0)) {
      ChainLoop next = interpreter_for(chain);
      if constexpr (sizeof...(kOthers) > 0) next = run_known<kChain, kOthers...>;
      return next(chain, arguments, result, pitch, rows, columns);
    }
    views[i] = {arguments[i].data, arguments[i].pitch, false};
    if (!is_number) continue;
    numbers[i] = load_as<float>(arguments[i].data);
    views[i] = {reinterpret_cast<std::byte*>(numbers + i), 0, true};
  }
  const auto run_vector = [&](int64_t row, int64_t column) __attribute__((always_inline)) {
    Block<1, false> block(row, column);
    block.start(views[0], kChain.narrow[0]);
    SARDONYX_UNROLLED for (int i = 0; i < kChain.count; ++i)
        block.follow(kChain.links[i], views[i + 1], kChain.narrow[i + 1]);
    block.finish(kChain.narrow_result, result, pitch);
  };
  for (int64_t row = 0, last = columns - kLanes<float>; row < rows; ++row) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < last; i += kLanes<float>) run_vector(row, i);
    run_vector(row, last);
  }
}

struct KnownChain {
  ChainForm chain;
  ChainLoop loop;
};
template <ChainForm kChain, unsigned... kNumbers>
constexpr KnownChain kKnown{kChain, run_known<kChain, kNumbers...>};

// Those that follow nearly every layer of some kind of model.
using enum Link;
constexpr DType kBFloat16 = DType::BFloat16, kFloat16 = DType::Float16;
constexpr KnownChain kKnownChains[] = {
    kKnown<ChainForm{1, {Sigmoid}}, 0b10>,
    kKnown<ChainForm{2, {Sigmoid, Multiply}}, 0b010>,                            // SiLU
    kKnown<ChainForm{5, {Multiply, Add, AtLeast, AtMost, Multiply}}, 0b011110>,  // HardSwish
    kKnown<ChainForm{6, {Divide, Round, Add, AtLeast, AtMost, ToLowBits}, {}, DType::UInt8}, 0b1111110>,
    // Dequantizing sums by one scale or a row of them, with a bias and with a residual.
    kKnown<ChainForm{4, {SubtractIntegers, FromInteger, Multiply, Add}}, 0b01100, 0b00100>,
    kKnown<ChainForm{5, {SubtractIntegers, FromInteger, Multiply, Add, Add}}, 0b001100, 0b000100>,
    // Rounding: in place, to memory, and with a residual.
    kKnown<ChainForm{1, {ToBFloat16}}, 0b10>,
    kKnown<ChainForm{1, {ToFloat16}}, 0b10>,
    kKnown<ChainForm{0, {}, {}, kBFloat16}>,
    kKnown<ChainForm{0, {}, {}, kFloat16}>,
    kKnown<ChainForm{4, {ToBFloat16, Add, ToBFloat16, AtLeast}, {kWide, kWide, kBFloat16}, kBFloat16},
           0b11010>,
    kKnown<ChainForm{4, {ToFloat16, Add, ToFloat16, AtLeast}, {kWide, kWide, kFloat16}, kFloat16}, 0b11010>,
};

ChainLoop find_chain(const Chain& chain) {
  for (const auto& [known, loop] : kKnownChains) {
    if (chain.count == known.count && chain.narrow_result == known.narrow_result &&
        __builtin_memcmp(chain.links, known.links, chain.count) == 0 &&
        __builtin_memcmp(chain.narrow, known.narrow, chain.count + 1) == 0)
      return loop;
  }
  return interpreter_for(chain);
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(ChainLoops, {find_chain, kWidensInRegisters})
