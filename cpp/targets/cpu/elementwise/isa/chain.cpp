// Interprets a chain once for every few vectors, which costs less than a trip through L1 for every link.
#include "targets/cpu/elementwise/isa/chain.h"

#include "targets/cpu/elementwise/isa/math.h"
#include "targets/cpu/gemm/isa/narrow.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {
namespace {

// A block has too many instructions for the processor to reach the next one's loads in time.
constexpr int kPrefetchBytes = 2048;
constexpr int kCacheLineBytes = 64;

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

template <class Math = Float16Math>
SARDONYX_VECTOR_INLINE Floats to_float16(Floats x) {
  if constexpr (kWidensInRegisters) return Narrow<Math>::round(x);
  __builtin_unreachable();
}

template <int kVectors, class Function>
SARDONYX_VECTOR_INLINE void update(Floats (&x)[kVectors], const TileView& operand, int64_t row,
                                   int64_t offset, Function function) {
  const std::byte* data = operand.data + row * operand.pitch;
  if (operand.repeats) {
    const Floats a = splat(load_as<float>(data));
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) x[i] = function(x[i], a);
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i)
      x[i] = function(x[i], load_as<Floats>(data + offset + i * kVectorBytes));
  }
}

template <int kVectors>
SARDONYX_VECTOR_INLINE void run_block(const Link* links, int count, const TileView* arguments, int64_t row,
                                      int64_t offset, std::byte* result) {
  using F = Floats;
  F x[kVectors] = {};
  const auto apply = [&](auto function) __attribute__((always_inline)) {
    update(x, *arguments++, row, offset, function);
  };
  if constexpr (kVectors == 8) {
#pragma GCC unroll 8
    for (int line = 0; line < kVectors * kVectorBytes; line += kCacheLineBytes) {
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
      case Link::ToFloat16: apply([](F v, F) { return to_float16(v); }); break;
      default: __builtin_unreachable();
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i) store(result + offset + i * kVectorBytes, x[i]);
}

// Link by link, a block's divisions would all come first, and the divider would then stand idle. So the one
// common chain that starts with a division, linear quantisation, is also written out.
bool is_quantization(const Link* links, int count, const TileView* arguments) {
  constexpr Link kLinks[] = {Link::Divide,  Link::Round,  Link::Add,
                             Link::AtLeast, Link::AtMost, Link::ToLowBits};
  if (count != sizeof kLinks || arguments[0].repeats) return false;
  for (int i = 0; i < count; ++i) {
    if (links[i] != kLinks[i] || !arguments[i + 1].repeats) return false;
  }
  return true;
}

void quantize_row(const TileView* arguments, int64_t row, std::byte* result, int64_t bytes) {
  const auto start = [&](int i) { return arguments[i].data + row * arguments[i].pitch; };
  const auto number = [&](int i) { return splat(load_as<float>(start(i))); };
  const Floats scale = number(1), zero = number(3), low = number(4), high = number(5);
  const std::byte* x = start(0);
  for (int64_t offset = 0; offset < bytes; offset += kVectorBytes) {
    const int64_t i = min(offset, bytes - kVectorBytes);
    store(result + i, to_low_bits(min(max(round(load_as<Floats>(x + i) / scale) + zero, low), high)));
  }
}

void run(const Link* links, int count, const TileView* arguments, std::byte* result, int64_t pitch,
         int64_t rows, int64_t columns) {
  constexpr int64_t kStep = kVectorBytes;
  const int64_t bytes = columns * sizeof(float);
  const bool quantizes = is_quantization(links, count, arguments);
  for (int64_t row = 0; row < rows; ++row, result += pitch) {
    if (quantizes) {
      quantize_row(arguments, row, result, bytes);
      continue;
    }
    int64_t i = 0;
    for (; i + 8 * kStep <= bytes; i += 8 * kStep) run_block<8>(links, count, arguments, row, i, result);
    for (; (bytes - i) / kStep == 4; i += 4 * kStep) run_block<4>(links, count, arguments, row, i, result);
    for (; i + 3 * kStep <= bytes; i += 3 * kStep) run_block<3>(links, count, arguments, row, i, result);
    for (; i < bytes; i += kStep) run_block<1>(links, count, arguments, row, min(i, bytes - kStep), result);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_LOOPS(ChainLoops, {run, kWidensInRegisters})
