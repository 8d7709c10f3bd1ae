#include "targets/cuda/simulator/libraries.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/number.h"
#include "targets/cuda/simulator/machine.h"

namespace sardonyx::cuda {
namespace {

using Role = Problem::Role;
using Values = std::vector<double>;  // in row-major order

// Real algorithms ask for up to 32 MiB, which matters to no test.
constexpr size_t kSimulatedWorkspace = 1000;

void expect(bool condition, const char* rule) {
  if (!condition) fail(ErrorKind::Target, "cuda-sim: a library call breaks the rule that ", rule);
}

template <class Visit>
void for_each_offset(const Layout& layout, size_t axis, int64_t offset, Visit& visit) {
  if (axis == layout.shape.size()) return visit(offset * size_of(layout.dtype));
  for (int64_t i = 0; i < layout.shape[axis]; ++i)
    for_each_offset(layout, axis + 1, offset + i * layout.strides[axis], visit);
}

Values read(const Layout& layout, const std::byte* data, bool in_tf32 = false) {
  Values values;
  auto append = [&](int64_t offset) {
    values.push_back(load_number(layout.dtype, flip_address(data) + offset).real());
  };
  if (layout) for_each_offset(layout, 0, 0, append);
  // To ten bits after the point, with ties away from zero as in cvt.rna.tf32.
  for (double& value : values) {
    if (in_tf32 && std::isfinite(value))
      value = std::bit_cast<float>((std::bit_cast<uint32_t>(static_cast<float>(value)) + 0x1000) & ~0x1fffu);
  }
  return values;
}

void write(const Layout& layout, std::byte* data, const Values& values) {
  auto next = values.begin();
  auto store = [&](int64_t offset) {
    // Integer sums wrap.
    const Number sum =
        is_float(layout.dtype) ? Number::of(*next++) : Number::of(static_cast<int64_t>(*next++));
    store_number(convert(sum, layout.dtype), flip_address(data) + offset);
  };
  for_each_offset(layout, 0, 0, store);
}

double dot(const double* a, const double* b, int64_t count) {
  constexpr int kChains = 8;  // independent sums, which the compiler turns into vectors
  double sums[kChains] = {};
  for (; count >= kChains; count -= kChains, a += kChains, b += kChains) {
    for (int i = 0; i < kChains; ++i) sums[i] += a[i] * b[i];
  }
  return std::inner_product(a, a + count, b, std::accumulate(sums, sums + kChains, 0.0));
}

// The right factor comes as [batch, N, K].
Values multiply(const Problem& problem, const Values& left, const Values& right) {
  const Shape& shape = problem.tensors[Role::kResult].shape;
  const int64_t depth = problem.tensors[Role::kLeft].shape[2];
  Values sums;
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    for (int64_t column = 0; column < shape[2]; ++column)
      sums.push_back(dot(&left[row * depth], &right[(row / shape[1] * shape[2] + column) * depth], depth));
  }
  return sums;
}

Values convolve(const Problem& problem, const Values& x, const Values& weights) {
  const Shape &image = problem.tensors[Role::kLeft].shape, &kernel = problem.tensors[Role::kRight].shape,
              &shape = problem.tensors[Role::kResult].shape;
  const int64_t depth = kernel[3], taps = kernel[1] * kernel[2],
                group_filters = shape[3] / (image[3] / depth);
  const Values padding(depth);
  Values sums;
  for (int64_t pixel = 0; pixel < shape[0] * shape[1] * shape[2]; ++pixel) {
    const int64_t top = pixel / shape[2] % shape[1] * problem.strides[0] - problem.pads_before[0];
    const int64_t left = pixel % shape[2] * problem.strides[1] - problem.pads_before[1];
    for (int64_t filter = 0; filter < shape[3]; ++filter) {
      double& sum = sums.emplace_back();
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t row = top + tap / kernel[2] * problem.dilations[0],
                      column = left + tap % kernel[2] * problem.dilations[1];
        const bool is_inside = row >= 0 && row < image[1] && column >= 0 && column < image[2];
        const int64_t source =
            ((pixel / shape[2] / shape[1] * image[1] + row) * image[2] + column) * image[3];
        sum += dot(is_inside ? &x[source + filter / group_filters * depth] : padding.data(),
                   &weights[(filter * taps + tap) * depth], depth);
      }
    }
  }
  return sums;
}

// As cuDNN does, it rounds the weights. A row that is wholly masked is zero, whatever it should be.
Values attend(const Problem& problem, const Values& query, const Values& key, const Values& values,
              const Values& mask) {
  const Shape &shape = problem.tensors[Role::kResult].shape, &cache = problem.tensors[Role::kRight].shape;
  const int64_t keys = cache[2], depth = cache[3], features = shape[3];
  Values sums(element_count(shape)), scores(keys);
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
    const int64_t position = row % shape[2], first_key = row / shape[2] / (shape[1] / cache[1]) * keys;
    const int64_t seen = problem.is_causal ? std::min(keys, position + 1) : keys;
    double largest = -INFINITY, total = 0;
    for (int64_t i = 0; i < seen; ++i) {
      scores[i] = dot(&query[row * depth], &key[(first_key + i) * depth], depth) *
                      std::bit_cast<float>(problem.scale_bits) +
                  (mask.empty() ? 0 : mask[row * keys + i]);
      largest = std::isnan(scores[i]) ? scores[i] : std::max(largest, scores[i]);
    }
    if (largest == -INFINITY) continue;
    double* const own = &sums[row * features];
    for (int64_t i = 0; i < seen; ++i) {
      const double weight = std::exp(scores[i] - largest);
      const double rounded = convert(Number::of(weight), problem.tensors[Role::kLeft].dtype).real();
      total += weight;
      for (int64_t j = 0; j < features; ++j) own[j] += rounded * values[(first_key + i) * features + j];
    }
    for (int64_t j = 0; j < features; ++j) own[j] /= total;
  }
  return sums;
}

void check_sizes(const Problem& problem) {
  const auto& [left, right, values, bias, residual, result] = problem.tensors;
  if (problem.operation == Operation::Attention) {
    return expect(left.shape[3] == right.shape[3] && right.shape[2] == values.shape[2] &&
                      result.shape == Shape{left.shape[0], left.shape[1], left.shape[2], values.shape[3]},
                  "sizes agree");
  }
  expect(!bias || (bias.shape == Shape{result.shape.back()} && (bias.strides[0] == 1 || bias.shape[0] == 1)),
         "the bias is a dense vector");
  expect(!residual || (residual.shape == result.shape && residual.dtype == result.dtype),
         "the residual is like the result");
  if (problem.operation == Operation::Product) {
    expect(problem.library == Library::Dnn || problem.activation != Activation::Gelu,
           "cuBLASLt has no GELU by erf");
    for (const Layout& matrices : {left, right}) {
      expect((matrices.strides[2] == 1 && matrices.strides[1] >= matrices.shape[2]) ||
                 (matrices.strides[1] == 1 && matrices.strides[2] >= matrices.shape[1]),
             "a matrix has a dense axis");
    }
    return expect(left.shape[2] == right.shape[1] &&
                      result.shape == Shape{left.shape[0], left.shape[1], right.shape[2]},
                  "sizes agree");
  }
  for (const int axis : {0, 1}) {
    const int64_t room = left.shape[axis + 1] + problem.pads_before[axis] + problem.pads_after[axis] -
                         ((right.shape[axis + 1] - 1) * problem.dilations[axis] + 1);
    expect(room >= 0 && result.shape[axis + 1] == room / problem.strides[axis] + 1,
           "the result's size follows from the pads");
  }
}

}  // namespace

SimulatedPlan::SimulatedPlan(Problem problem) : problem_(std::move(problem)) {
  for (const Layout& tensor : problem_.tensors) {
    expect(!tensor || (element_count(tensor.shape) > 0 && std::ranges::min(tensor.strides) >= 0),
           "tensors are not empty, and strides are not negative");
  }
  check_sizes(problem_);
  workspace_bytes = kSimulatedWorkspace;
}

std::vector<Region> SimulatedPlan::regions(const Work& work) const {
  std::vector<Region> regions{
      {work.address(Role::kRoles), work.address(Role::kRoles) + workspace_bytes, true}};
  for (size_t role = 0; role < Role::kRoles; ++role) {
    const Layout& tensor = problem_.tensors[role];
    if (!tensor) continue;
    expect(work.words[role] % tensor.alignment == 0, "addresses are aligned as was planned");
    regions.push_back({work.address(role), work.address(role) + tensor.bytes(), role == Role::kResult});
  }
  return regions;
}

void SimulatedPlan::run(const Work& work) const {
  std::memset(flip_address(work.address(Role::kRoles)), 0xff, workspace_bytes);
  std::array<Layout, Role::kRoles> tensors = problem_.tensors;
  if (Layout& right = tensors[Role::kRight]; problem_.operation == Operation::Product) {
    std::swap(right.shape[1], right.shape[2]);
    std::swap(right.strides[1], right.strides[2]);
  }
  if (Layout& mask = tensors[Role::kBias]; mask && problem_.operation == Operation::Attention) {
    for (int axis = 0; axis < 3; ++axis) {
      if (std::exchange(mask.shape[axis], tensors[Role::kLeft].shape[axis]) == 1) mask.strides[axis] = 0;
    }
  }
  const auto given = [&](Role role) {
    return read(tensors[role], work.address(role), problem_.in_tf32 && role <= Role::kRight);
  };
  const Values left = given(Role::kLeft), right = given(Role::kRight), bias = given(Role::kBias);
  if (problem_.operation == Operation::Attention)
    return write(tensors[Role::kResult], work.address(Role::kResult),
                 attend(problem_, left, right, given(Role::kValues), bias));

  Values sums = (problem_.operation == Operation::Product ? multiply : convolve)(problem_, left, right);
  const Values residual = given(Role::kResidual);
  for (size_t i = 0; i < sums.size(); ++i) {
    double& sum = sums[i];
    if (!residual.empty()) sum += residual[i];
    if (!bias.empty()) sum += bias[i % bias.size()];
    if (problem_.activation == Activation::Relu && sum < 0) sum = 0;
    if (problem_.activation == Activation::Gelu) sum *= std::erfc(-sum / std::sqrt(2.0)) / 2;
  }
  write(tensors[Role::kResult], work.address(Role::kResult), sums);
}

Planned plan_simulated(const Problem& problem) {
  auto plan = std::make_shared<SimulatedPlan>(problem);
  for (const auto& [role, along] : {std::pair{Role::kLeft, 2}, {Role::kRight, 1}}) {
    const Layout& factor = problem.tensors[role];
    if (size_of(factor.dtype) != 1) continue;
    expect(factor.strides[along] == 1, "bytes are dense along the depth");
    const int unit = is_float(factor.dtype) ? 16 : 4;
    if (factor.strides[3 - along] % unit != 0 || factor.shape[along] % unit != 0 || factor.alignment < unit ||
        problem.tensors[Role::kResult].shape[2] % 4 != 0)
      return {.refusal = "has no algorithm for it"};
  }
  return {std::move(plan)};
}

}  // namespace sardonyx::cuda
