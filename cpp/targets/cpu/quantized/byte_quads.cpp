#include "targets/cpu/quantized/byte_quads.h"

namespace sardonyx::cpu {
namespace {

constexpr int kLargestPair = INT16_MAX / UINT8_MAX;
// An excess costs about as much as quads save on half this many pairs.
constexpr int64_t kFewestPairsForEachExcess = 200;
constexpr int64_t kSampledPairs = 16 << 10;
constexpr int64_t kGrainBytes = 32 << 10;

// Where the signs differ, neither product alone can pass the limit, and nor can the sum of the weights.
int excess_of(const int8_t* pair) {
  const int sum = pair[0] + pair[1];
  return sum - std::clamp(sum, -kLargestPair, kLargestPair);
}

}  // namespace

bool suits_byte_quads(ir::Value a, ir::Value b, int batch_axes, Isa isa) {
  if (a.dtype() != DType::UInt8 || b.dtype() != DType::Int8 || !static_view(b, batch_axes) ||
      !loops<ProductLoops>(isa).by_arithmetic[static_cast<int>(Arithmetic::ByteQuads)].multiply)
    return false;
  // Neighbours in memory stand in for those in depth: this decides only the speed.
  const Tensor weights = b.storage().constant->tensor();
  const int64_t pairs = weights.size() / 2, step = pairs / kSampledPairs | 1;
  int64_t excesses = 0;
  for (int64_t i = 0; i < pairs; i += step)
    excesses += excess_of(reinterpret_cast<const int8_t*>(weights.data) + 2 * i) != 0;
  return excesses * step * kFewestPairsForEachExcess <= pairs;
}

void cut_pairs(Panels& panels, ThreadPool& pool) {
  panels.excesses.resize(panels.count);
  pool.split(panels.count, kGrainBytes / (panels.panel_bytes + 1) + 1, [&](int64_t begin, int64_t end, int) {
    for (int64_t panel = begin; panel < end; ++panel) {
      auto* const weights = reinterpret_cast<int8_t*>(panels.data + panel * panels.panel_bytes);
      for (int64_t i = 0; i < panels.panel_bytes; i += 2) {
        const int excess = excess_of(weights + i);
        if (excess == 0) continue;
        weights[i] = static_cast<int8_t>(weights[i] - excess);
        panels.excesses[panel].push_back(
            {i / panels.step_bytes * 4 + i % 4, static_cast<int32_t>(i % panels.step_bytes / 4), excess});
      }
    }
  });
}

void add_excesses(const Panels& panels, int64_t first, const Product& product) {
  const int64_t segment_bytes = 4 * product.depth;
  for (int64_t column = 0; column < product.columns; column += panels.width) {
    for (const Panels::Excess& excess : panels.excesses[first++]) {
      const int64_t segment = excess.position / segment_bytes;
      const int64_t offset = product.table_offset + excess.position % segment_bytes;
      auto* sum = static_cast<uint32_t*>(product.c) + column + excess.column;
      for (int64_t row = 0; row < product.rows; ++row, sum += product.c_pitch / 4) {
        const std::byte* start = product.table
                                     ? product.table[segment * product.table_pitch + row]
                                     : static_cast<const std::byte*>(product.a) + row * product.a_pitch;
        *sum += static_cast<uint32_t>(excess.weight * static_cast<int>(start[offset]));
      }
    }
  }
}

}  // namespace sardonyx::cpu
