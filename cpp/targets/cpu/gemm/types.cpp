#include "targets/cpu/gemm/types.h"

#include "core/error.h"
#include "targets/cpu/gemm/byte_quads.h"

namespace sardonyx::cpu {

template <class Name>
const MicrokernelLoops& loops_of(Isa isa) {
  return loops<LoopsOf<Name>>(isa);
}

// The first row that can take a product gets it.
constexpr Microkernel kMicrokernels[] = {
    {DType::UInt8, DType::Int8, 4, loops_of<struct ByteDots>, kByteDots},
    {DType::Int8, DType::Int8, 4, loops_of<struct SignedByteDots>, kSignedByteDots},
    {DType::UInt8, DType::Int8, 4, loops_of<struct ByteQuads>, 0, &kUnsaturatedPairs},
    {DType::UInt8, DType::Int8, 4, loops_of<struct MendedQuads>, 0, nullptr, /*wants_small_codes=*/true},
    {DType::Int16, DType::Int16, 2, loops_of<struct ShortDots>, kByteDots},
    {DType::Int16, DType::Int8, 2, loops_of<struct Int8Weights>},
    {DType::Int16, DType::Int16, 2, loops_of<struct Int16Pairs>},
    {DType::Int32, DType::Int32, 1, loops_of<struct Int32Gemm>},
    {DType::Int64, DType::Int64, 1, loops_of<struct Int64Gemm>},
    {DType::BFloat16, DType::BFloat16, 2, loops_of<struct BFloat16Dots>, kBFloat16Dots},
    {DType::Float32, DType::BFloat16, 1, loops_of<struct BFloat16Weights>},
    {DType::Float32, DType::Float16, 1, loops_of<struct Float16Weights>},
    {DType::Float32, DType::Float32, 1, loops_of<struct Float32Gemm>},
    {DType::Float64, DType::Float64, 1, loops_of<struct Float64Gemm>},
};

namespace {

// More threads than this divide the rows as well.
constexpr int kMostPanelSharers = 4;

bool holds(DType wide, DType dtype) {
  if (wide == DType::Int16 && is_integer(dtype) && size_of(dtype) == 1) return true;
  const DType sum = compute_type(dtype);
  return wide == dtype || (is_float(wide) == is_float(sum) && size_of(wide) == size_of(sum));
}

bool runs_on(const Microkernel& row, const Machine& machine) {
  return (row.needs & ~machine.features) == 0 && row.loops(machine.isa).multiply;
}

const Microkernel& find_microkernel(DType a, DType b, const Machine& machine, const ir::Constant* weights,
                                    bool has_small_codes = false) {
  for (const Microkernel& row : kMicrokernels) {
    if (!holds(row.a, a) || !holds(row.b, b) || !runs_on(row, machine)) continue;
    if (row.wants_small_codes && !has_small_codes) continue;
    if (!row.rule || (weights && row.rule->suits(weights->tensor()))) return row;
  }
  fail(ErrorKind::Internal, "internal error: no microkernel multiplies ", a, " by ", b);
}

}  // namespace

GemmTypes::GemmTypes(DType a, DType b, const Machine& machine, const ir::Constant* weights,
                     bool has_small_codes)
    : isa(machine.isa), sum(compute_type(a)), width(size_of(sum)) {
  // A B that changes would have to be rounded in each run, which costs what it saves.
  const auto can_round = [](DType dtype) { return dtype == DType::Float32 || dtype == DType::BFloat16; };
  if (machine.may_round_factors && machine.features & kBFloat16Dots && weights && can_round(a) &&
      can_round(b))
    a = b = DType::BFloat16;
  const Microkernel& row = find_microkernel(a, b, machine, weights, has_small_codes);
  operand = size_of(row.a) == width ? sum : row.a;
  packed = size_of(row.b) == width ? sum : row.b;
  kr = row.kr;
  rule = row.rule;
  packed_loop = &row.loops(isa);
  loop = size_of(operand) == size_of(packed) ? packed_loop
                                             : &find_microkernel(row.a, row.a, machine, nullptr).loops(isa);
}

int64_t GemmTypes::panel_width(int64_t columns, int threads) const {
  const int64_t vectors = divide_up(columns, loop->lanes), widest = loop->max_panel_vectors;
  if (vectors <= widest) return std::max<int64_t>(vectors, 1) * loop->lanes;
  // The widest is a little quicker, unless it leaves a thin last panel, or a thread without one.
  const auto padded = [&](int64_t panel) {
    return round_up(vectors, std::min(threads, kMostPanelSharers) * panel);
  };
  return (widest > 2 && 15 * padded(widest) > 16 * padded(widest - 1) ? widest - 1 : widest) * loop->lanes;
}

int64_t GemmTypes::packed_width(int64_t segments, int64_t depth, int64_t columns, int threads) const {
  const bool takes_dots = packed_loop->dots && columns <= kMostDotColumns && steps(depth) >= loop->lanes &&
                          segments * depth >= kShortestDot * columns;
  return takes_dots ? 1 : panel_width(columns, threads);
}

std::optional<ir::ByteTypes> byte_types(const Machine& machine) {
  for (const Microkernel& row : kMicrokernels) {
    if (size_of(row.a) == 1 && runs_on(row, machine)) return ir::ByteTypes{row.a, row.b};
  }
  return {};
}

}  // namespace sardonyx::cpu
