// The microkernels for four uint8 of A by four int8 of B, where there is no dot product. x86 adds
// neighbouring products in 16 bits, and saturates: one has weights that cannot (gemm/byte_quads.h), and one
// looks at A.
#include "targets/cpu/gemm/isa/tiling.h"

namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE {

struct QuadMath : PlainMath<uint32_t> {
  static constexpr bool kAvailable = kIsa != Isa::Baseline;
  static constexpr int kMaxRows = 4;  // its vector of ones needs a register too

  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
    add_pair_products(sum, bit_cast<UInts>(byte_pair_products(a, b)), splat(0x10001u));
  }
};

// The even bytes and the odd ones as int16, which never saturate.
struct WideQuadMath : QuadMath {
  SARDONYX_VECTOR_INLINE static void add_product(UInts& sum, UInts a, UInts b) {
    const auto codes = bit_cast<Vector<uint16_t>>(a), weights = bit_cast<Vector<uint16_t>>(b);
    add_pair_products(sum, bit_cast<UInts>(codes & 255),
                      bit_cast<UInts>(bit_cast<Shorts>(weights << 8) >> 8));
    add_pair_products(sum, bit_cast<UInts>(codes >> 8), bit_cast<UInts>(bit_cast<Shorts>(weights) >> 8));
  }
};

// Two neighbouring codes that sum to no more than this saturate under no weights.
constexpr int16_t kLargestCodePair = INT16_MIN / INT8_MIN;
// Past one large step in so many, mending them costs more than wide products.
constexpr int64_t kFewestStepsForEachLarge = 20;
constexpr int64_t kSampledRows = 13;  // one in so many, which seldom divides an image's width

// Calls visit(row, step of B, its codes) for each step of A that has a larger pair.
template <class Visit>
SARDONYX_VECTOR_INLINE void for_each_large_step(const GemmCall& call, int64_t row_step, const Visit& visit) {
  constexpr int kWidth = kLanes<uint32_t>;
  const auto pair_sums = [](UInts codes) { return byte_pair_products(codes, splat(0x01010101u)); };
  const int64_t depth = call.depth;
  const int64_t together = !call.table && call.a_pitch == 4 * depth && row_step == 1 ? call.rows : 1;
  for (int64_t segment = 0; segment < call.segments; ++segment) {
    for (int64_t row = 0, steps = together * depth; row < call.rows; row += together * row_step) {
      const auto* const codes = static_cast<const uint32_t*>(start_of(call, segment, row));
      for (int64_t i = 0; i < steps; i += kWidth) {
        while (i + 4 * kWidth < steps) {
          const auto at = [&](int vector) { return pair_sums(load(codes + i + vector * kWidth)); };
          if (any(max(max(at(0), at(1)), max(at(2), at(3))) > kLargestCodePair)) break;
          i += 4 * kWidth;
        }
        const UInts next = i + kWidth <= steps ? load(codes + i) : load_first(codes + i, steps - i);
        for (uint64_t lanes = lane_bits(bit_cast<Ints>(pair_sums(next) > kLargestCodePair) != 0); lanes != 0;
             lanes &= lanes - 1) {
          const int64_t step = i + __builtin_ctzll(lanes);
          visit(row + step / depth, segment * depth + step % depth, load_as<uint32_t>(codes + step));
        }
      }
    }
  }
}

// Adds what one step lost to saturation.
void mend(const GemmCall& call, int64_t row, int64_t step, uint32_t codes) {
  constexpr int kWidth = kLanes<uint32_t>;
  auto* sums = reinterpret_cast<uint32_t*>(static_cast<char*>(call.c) + row * call.c_pitch);
  const char* panel = static_cast<const char*>(call.b) + step * call.b_pitch;
  const int64_t panel_pitch = call.panel_pitch, vectors = call.panel_vectors;
  for (int64_t left = call.columns; left > 0; panel += panel_pitch) {
    for (int v = 0; v < vectors && left > 0; ++v, left -= kWidth, sums += kWidth) {
      const UInts weights = load_as<UInts>(panel + v * kVectorBytes);
      UInts exact{}, added{};
      WideQuadMath::add_product(exact, splat(codes), weights);
      QuadMath::add_product(added, splat(codes), weights);
      if (left < kWidth) return store_first(sums, load_first(sums, left) + exact - added, left);
      store(sums, load(sums) + exact - added);
    }
  }
}

// For codes that are mostly small, as after a ReLU.
template <class Math>
void multiply_and_mend(const GemmCall& call) {
  int64_t large = 0;
  for_each_large_step(call, kSampledRows, [&](int64_t, int64_t, uint32_t) { ++large; });
  const int64_t sampled = (call.rows + kSampledRows - 1) / kSampledRows * call.segments * call.depth;
  if (large * kFewestStepsForEachLarge > sampled) return multiply<WideQuadMath>(call);
  multiply<Math>(call);
  for_each_large_step(call, 1,
                      [&](int64_t row, int64_t step, uint32_t codes) { mend(call, row, step, codes); });
}

struct MendedQuadMath : QuadMath {};
template <>
constexpr MicrokernelLoops loops_for<MendedQuadMath>() {
  MicrokernelLoops loops = loops_for<QuadMath>();
  if constexpr (QuadMath::kAvailable) {
    loops.multiply = multiply_and_mend<QuadMath>;
    loops.dots = dots<WideQuadMath>;
  }
  return loops;
}

}  // namespace sardonyx::cpu::SARDONYX_ISA_NAMESPACE

SARDONYX_EXPORT_MICROKERNEL(ByteQuads, QuadMath)
SARDONYX_EXPORT_MICROKERNEL(MendedQuads, MendedQuadMath)
