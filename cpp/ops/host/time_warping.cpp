// ONNX Runtime's DynamicTimeWarping, with which Whisper aligns words to time.
#include <algorithm>
#include <limits>

#include "ops/microsoft/inputs.h"

namespace sardonyx::ops {
namespace {

// The rows and the columns of the cheapest path from corner to corner: int32[2, steps].
Tensor cheapest_path(const Tensor& costs) {
  enum Move : uint8_t { kRight = 1, kDown = 2 };
  const int64_t rows = costs.shape[0], columns = costs.shape[1];
  std::vector<uint8_t> moves(rows * columns);
  std::vector<float> above(columns + 1, std::numeric_limits<float>::infinity()), totals = above;
  above[0] = 0;
  for (int64_t i = 0, cell = 0; i < rows; ++i) {
    totals[0] = std::numeric_limits<float>::infinity();
    for (int64_t j = 0; j < columns; ++j, ++cell) {
      const float diagonal = above[j], up = above[j + 1], left = totals[j];
      // As in Whisper, any tie goes to the left.
      moves[cell] = diagonal < up && diagonal < left ? kRight | kDown
                    : up < diagonal && up < left     ? kDown
                                                     : kRight;
      const float before = moves[cell] == kRight ? left : moves[cell] == kDown ? up : diagonal;
      totals[j + 1] = costs.elements<float>()[cell] + before;
    }
    std::swap(above, totals);
  }
  std::vector<int32_t> path_rows, path;
  for (int64_t i = rows - 1, j = columns - 1; i >= 0 && j >= 0;) {
    path_rows.push_back(static_cast<int32_t>(i));
    path.push_back(static_cast<int32_t>(j));
    const uint8_t move = moves[i * columns + j];
    i -= (move & kDown) != 0;
    j -= (move & kRight) != 0;
  }
  path.insert(path.end(), path_rows.begin(), path_rows.end());
  std::ranges::reverse(path);
  return Tensor::of(DType::Int32, {2, std::ssize(path_rows)}, path);
}

Results dynamic_time_warping(Node& node) {
  const Value x = wide_input(node, 0, "the input", DType::Float32);
  const Value costs = with_rank(x.rank() == 3 ? squeeze(x, 0) : x, "the input", 2);
  return node.step("DynamicTimeWarping", {costs}, [](std::span<const Object> inputs, Run& run) {
    return std::vector<Object>{cheapest_path(run.to_host(inputs[0].tensor()))};
  });
}

const VendorFamily kHostTimeWarpingFamily(kMicrosoft,
                                          {{"DynamicTimeWarping", dynamic_time_warping, {}, kAllInputs}});

}  // namespace
}  // namespace sardonyx::ops
