// Interprets a chain once for every few vectors, which costs less than a trip through L1 for every link.
#include "targets/cpu/elementwise/isa/chain.h"

#include "targets/cpu/elementwise/isa/math.h"
#include "targets/cpu/gemm/isa/narrow.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// A block has too many instructions for the processor to reach the next one's loads in time.
constexpr int kPrefetchBytes = 2048;
constexpr int kBlock = 8;  // vectors

// Truncates and clamps. NaN gives 0.
SARDONYX_VECTOR_INLINE Ints to_integer(Floats x) {
  const Ints too_large = x >= 0x1p31f;
#if defined(SARDONYX_BUILD_AVX2)
  return (bit_cast<Ints>(_mm256_cvttps_epi32(x)) ^ too_large) & ~is_nan(x);
#else
  return convert_lanes<int32_t>(x < 0x1p31f ? max(x, splat(-0x1p31f)) : Floats{}) | (too_large & INT32_MAX);
#endif
}

SARDONYX_VECTOR_INLINE Ints to_low_bits(Floats x) {
#if defined(SARDONYX_BUILD_AVX2)
  return bit_cast<Ints>(_mm256_cvttps_epi32(x));  // NaN sets only the top bit
#else
  return to_integer(x);
#endif
}

SARDONYX_VECTOR_INLINE Floats to_bfloat16(Floats x) {
  constexpr uint32_t kQuietBit = 1 << 22;
  return Narrow<BFloat16Math>::round(from_bits(bits_of(x) | (bit_cast<UInts>(is_nan(x)) & kQuietBit)));
}

// A block's vectors follow one another along a row, or with kDown they lie one below the other.
template <bool kDown, int kVectors, class Function>
SARDONYX_VECTOR_INLINE void update(Floats (&x)[kVectors], const TileView& operand, int64_t row,
                                   int64_t offset, Function function) {
  const std::byte* data = operand.data + row * operand.pitch;
  const int64_t step = kDown ? operand.pitch : kVectorBytes;
  if (operand.repeats && (!kDown || step == 0)) {
    const Floats a = splat(load_as<float>(data));
    SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) x[i] = function(x[i], a);
  } else if (operand.repeats) {
    SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) x[i] =
        function(x[i], splat(load_as<float>(data + i * step)));
  } else {
    SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) x[i] =
        function(x[i], load_as<Floats>(data + offset + i * step));
  }
}

// `step` is that of the result's vectors.
template <int kVectors, bool kDown = false>
SARDONYX_VECTOR_INLINE void run_block(const Link* links, int count, const TileView* arguments, int64_t row,
                                      int64_t offset, std::byte* result, int64_t step = kVectorBytes) {
  using F = Floats;
  F x[kVectors] = {};
  const auto apply = [&](auto function) __attribute__((always_inline)) {
    update<kDown>(x, *arguments++, row, offset, function);
  };
  if constexpr (kVectors == kBlock && !kDown) {
    SARDONYX_UNROLLED for (int line = 0; line < kVectors * kVectorBytes; line += kCacheLine) {
      __builtin_prefetch(arguments->data + row * arguments->pitch + offset + kPrefetchBytes + line);
    }
  }
  apply([](F, F a) { return a; });
  for (const Link* end = links + count; links != end; ++links) {
    switch (*links) {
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
      case Link::Round: apply([](F v, F) { return round(v); }); break;
      case Link::FromInteger: apply([](F v, F) { return convert_lanes<float>(bit_cast<Ints>(v)); }); break;
      case Link::ToInteger: apply([](F v, F) { return bit_cast<F>(to_integer(v)); }); break;
      case Link::ToLowBits: apply([](F v, F) { return bit_cast<F>(to_low_bits(v)); }); break;
      case Link::ToBFloat16: apply([](F v, F) { return to_bfloat16(v); }); break;
      case Link::ToFloat16: apply([](F v, F) { return Narrow<Float16Math>::round(v); }); break;
      default: __builtin_unreachable();
    }
  }
  SARDONYX_UNROLLED for (int i = 0; i < kVectors; ++i) store(result + offset + i * step, x[i]);
}

// Whether the chain is these links, of which the first `numbers` have one number as their operand.
template <int kCount>
bool is_chain(const Link (&wanted)[kCount], int numbers, const Link* links, int count,
              const TileView* arguments) {
  if (count != kCount || arguments[0].repeats) return false;
  for (int i = 0; i < count; ++i) {
    const TileView& operand = arguments[i + 1];
    if (links[i] != wanted[i] || operand.repeats != (i < numbers) || (operand.repeats && operand.pitch != 0))
      return false;
  }
  return true;
}

// Two chains are common enough to be written out. Link by link, linear quantisation's divisions would all
// come first, and the divider would then stand idle; and HardSwish follows every layer of a mobile network.
bool run_written_out(const Link* links, int count, const TileView* arguments, std::byte* result,
                     int64_t pitch, int64_t rows, int64_t bytes) {
  using enum Link;
  const auto number = [&](int i) { return splat(load_as<float>(arguments[i].data)); };
  const auto for_each_vector = [&](TileView last, auto function) __attribute__((always_inline)) {
    const TileView first = arguments[0];
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t offset = 0; offset < bytes; offset += kVectorBytes) {
        const int64_t i = min(offset, bytes - kVectorBytes);
        store(result + row * pitch + i, function(load_as<Floats>(first.data + row * first.pitch + i),
                                                 load_as<Floats>(last.data + row * last.pitch + i)));
      }
    }
    return true;
  };
  if (is_chain({Divide, Round, Add, AtLeast, AtMost, ToLowBits}, 6, links, count, arguments)) {
    const Floats scale = number(1), zero = number(3), low = number(4), high = number(5);
    return for_each_vector(arguments[0], [&](Floats x, Floats) {
      return to_low_bits(min(max(round(x / scale) + zero, low), high));
    });
  }
  if (is_chain({Multiply, Add, AtLeast, AtMost, Multiply}, 4, links, count, arguments)) {
    const Floats slope = number(1), shift = number(2), low = number(3), high = number(4);
    return for_each_vector(arguments[5],
                           [&](Floats x, Floats y) { return min(max(x * slope + shift, low), high) * y; });
  }
  return false;
}

void run(const Link* links, int count, const TileView* arguments, std::byte* result, int64_t pitch,
         int64_t rows, int64_t columns) {
  constexpr int64_t kStep = kVectorBytes;
  const int64_t bytes = columns * sizeof(float), whole = bytes - bytes % (kBlock * kStep);
  if (run_written_out(links, count, arguments, result, pitch, rows, bytes)) return;
  // What is left of each row goes down the rows, as far as they fill blocks.
  const int64_t stacked = rows - rows % kBlock;
  for (int64_t row = 0; row < rows; ++row, result += pitch) {
    int64_t i = 0;
    for (; i < whole; i += kBlock * kStep) run_block<kBlock>(links, count, arguments, row, i, result);
    if (row < stacked) {
      for (; row % kBlock == 0 && i < bytes; i += kStep)
        run_block<kBlock, true>(links, count, arguments, row, min(i, bytes - kStep), result, pitch);
      continue;
    }
    for (; i + 3 * kStep <= bytes; i += 3 * kStep) run_block<3>(links, count, arguments, row, i, result);
    for (; i < bytes; i += kStep) run_block<1>(links, count, arguments, row, min(i, bytes - kStep), result);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(ChainLoops, {run, kWidensInRegisters})
