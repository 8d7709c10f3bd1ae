#include "targets/cpu/product_rig.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "core/error.h"
#include "testing.h"

namespace sardonyx::cpu::testing {
namespace {

constexpr double kLow = -20, kHigh = 30;

std::byte* address(const Tensor& tensor, const Shape& index) {
  return tensor.data + std::inner_product(index.begin(), index.end(), tensor.strides.begin(), int64_t{0}) *
                           size_of(tensor.dtype);
}

Argument argument_of(const Tensor& tensor) {
  return {tensor.dtype, tensor.shape, tensor.strides, tensor.data};
}

ir::Value value_of(ir::Graph& graph, const Tensor& tensor, bool constant) {
  const int width = size_of(tensor.dtype);
  const Shape flat{static_cast<int64_t>(tensor.buffer->bytes) / width};
  ir::Storage storage{constant ? ir::Storage::Kind::Constant : ir::Storage::Kind::Input, tensor.dtype,
                      ir::to_dims(flat)};
  if (constant)
    storage.constant = std::make_shared<ir::Constant>(Tensor::over(tensor.buffer, tensor.dtype, flat));
  return graph.add_view({&graph.add_storage(std::move(storage)).storage(), tensor.dtype,
                         ir::to_dims(tensor.shape), ir::to_dims(tensor.strides),
                         (tensor.data - tensor.buffer->data) / width});
}

// A bias, and a residual.
std::vector<Tensor> operands_for(const ProductRig& rig) {
  const DType sum = compute_type(rig.a.dtype);
  Tensor bias = small_integers(sum, {rig.result.back()});
  bias.strides.insert(bias.strides.begin(), rig.result.size() - 1, 0);
  bias.shape = rig.result;
  std::vector<int> order(rig.result.size());
  std::iota(order.begin(), order.end(), 0);
  if (rig.ending == Ending::UnevenResidual) std::reverse(order.begin(), order.end() - 1);
  return {bias,
          small_integers(rig.ending == Ending::RoundedResidual ? DType::Float16 : sum, rig.result, order, 3)};
}

ir::Program program_for(Ending ending, DType sum) {
  using enum ScalarOp;
  if (ending == Ending::None) return {};
  if (ending == Ending::Float64) return {{Accumulator, sum}, {Cast, DType::Float64, {0}}};
  ir::Program program{{Load, sum, {0}}, {Accumulator, sum}, {Add, sum, {1, 0}}};
  if (ending == Ending::RoundedClamp) {
    constexpr DType kNarrow = DType::BFloat16;
    program.insert(program.end(), {{Cast, kNarrow, {2}},
                                   {Constant, kNarrow, {}, convert(Number::of(kLow), kNarrow)},
                                   {Maximum, kNarrow, {3, 4}}});
    return program;
  }
  if (ending == Ending::RoundedResidual) {
    constexpr DType kNarrow = DType::Float16;
    program.insert(program.end(), {{Cast, kNarrow, {2}}, {Load, kNarrow, {1}}, {Add, kNarrow, {3, 4}}});
    return program;
  }
  if (ending == Ending::BiasThenAbs) {
    program.push_back({Abs, sum, {2}});
    return program;
  }
  program.insert(program.end(), {{Load, sum, {1}},
                                 {Add, sum, {3, 2}},
                                 {Constant, sum, {}, convert(Number::of(kLow), sum)},
                                 {Maximum, sum, {4, 5}},
                                 {Constant, sum, {}, convert(Number::of(kHigh), sum)},
                                 {Minimum, sum, {7, 6}}});
  return program;
}

}  // namespace

Tensor small_integers(DType dtype, const Shape& shape, const std::vector<int>& order, int64_t gap) {
  Shape strides(shape.size());
  int64_t count = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    const size_t axis = order.empty() ? i : order[i];
    strides[axis] = count;
    count = count * shape[axis] + (i + 1 == shape.size() ? gap : 0);
  }
  Tensor tensor = Tensor::empty(dtype, {count});
  const int width = size_of(dtype);
  std::byte choices[7][sizeof(double)];
  for (int64_t i = 0; i < 7; ++i) {
    store_number(convert(Number::of(is_unsigned_integer(dtype) ? i : i - 3), dtype), choices[i]);
  }
  std::minstd_rand random(count + 1);
  for (int64_t i = 0; i < count; ++i) std::memcpy(tensor.data + i * width, choices[random() % 7], width);
  tensor.shape = shape;
  tensor.strides = strides;
  return tensor;
}

Tensor fractions(const Shape& shape) {
  Tensor tensor = Tensor::empty(DType::Float32, shape);
  std::minstd_rand random(tensor.size() + 1);
  for (float& x : tensor.elements<float>()) x = static_cast<float>(random() % 2001) / 1000 - 1;
  return tensor;
}

double element(const Tensor& tensor, const Shape& index) {
  const std::byte* place = address(tensor, index);
  return tensor.dtype == DType::Float32 ? *reinterpret_cast<const float*>(place)
                                        : load_number(tensor.dtype, place).real();
}

void set_element(const Tensor& tensor, const Shape& index, double value) {
  store_number(convert(Number::of(value), tensor.dtype), address(tensor, index));
}

void for_each_index(const Shape& shape, const std::function<void(const Shape&)>& visit) {
  Shape index(shape.size());
  for (int64_t left = element_count(shape); left > 0; --left) {
    visit(index);
    for (size_t axis = shape.size(); axis-- > 0 && ++index[axis] == shape[axis];) index[axis] = 0;
  }
}

Tensor ProductRig::run(Isa isa, int threads, std::string* description) const {
  const DType sum = compute_type(a.dtype);
  const ir::Program program = program_for(ending, sum);
  Tensor output = Tensor::empty(program.empty() ? sum : program.back().dtype, result);
  std::memset(output.data, 0x7f, output.bytes());
  ir::Graph graph;
  ir::Node node{primitive,
                {value_of(graph, a, false), value_of(graph, b, constant)},
                {value_of(graph, output, false)},
                ir::to_dims(sizes),
                program};
  Launch launch{{argument_of(a), argument_of(b)}, {argument_of(output)}, {}, sizes};
  const std::vector<Tensor> operands = operands_for(*this);
  for (const Tensor& operand : operands) {
    node.operands.push_back(value_of(graph, operand, false));
    launch.operands.push_back(argument_of(operand));
  }

  const Setting setting("SARDONYX_ISA", name_of(isa));
  const auto target = runtime::create_target("cpu", threads);
  const ir::Node* nodes[] = {&node};
  const auto kernels = target->compile(nodes);
  if (kernels[0]->holds_input(1)) launch.inputs[1].data = nullptr;
  const std::string ran = run_once(*target, *kernels[0], launch);
  if (description) *description = ran;

  // A packed form that replaced the weights must give them back.
  if (constant) {
    const auto& weights = *node.inputs[1].storage().constant;
    REQUIRE(std::memcmp(weights.tensor().data, b.buffer->data, b.buffer->bytes) == 0);
  }
  return output;
}

void ProductRig::check(const std::function<double(const Shape&)>& sum_at, double tolerance) const {
  INFO(cat(a, a.strides, " by ", b, b.strides, " to ", result, primitive->attributes(),
           constant ? ", constant" : "", ", ending ", static_cast<int>(ending)));
  const std::vector<Tensor> operands = operands_for(*this);
  std::vector<double> expected;
  for_each_index(result, [&](const Shape& index) {
    double value = sum_at(index);
    if (ending == Ending::BiasThenAbs) value = std::abs(value + element(operands[0], index));
    if (ending == Ending::BiasResidualClamp || ending == Ending::UnevenResidual) {
      value = std::clamp(value + element(operands[0], index) + element(operands[1], index), kLow, kHigh);
    }
    const auto rounded = [](double x, DType dtype) { return convert(Number::of(x), dtype).real(); };
    if (ending == Ending::RoundedClamp)
      value = std::max(rounded(value + element(operands[0], index), DType::BFloat16), kLow);
    if (ending == Ending::RoundedResidual) {
      value =
          rounded(rounded(value + element(operands[0], index), DType::Float16) + element(operands[1], index),
                  DType::Float16);
    }
    expected.push_back(value);
  });
  const bool has_bytes = is_integer(a.dtype) && size_of(a.dtype) == 1;
  on_each_machine(has_bytes                    ? kByteDots | kSignedByteDots
                  : a.dtype == DType::BFloat16 ? kBFloat16Dots
                                               : 0,
                  [&](Isa isa) {
                    const Tensor output = run(isa, 2);
                    const double* wanted = expected.data();
                    std::string first_difference;
                    for_each_index(result, [&](const Shape& index) {
                      const double got = element(output, index), want = *wanted++;
                      const bool agrees = got == want || std::abs(got - want) <= tolerance ||
                                          (std::isnan(got) && std::isnan(want));
                      if (!agrees && first_difference.empty())
                        first_difference = cat(index, ": ", got, ", not ", want);
                    });
                    REQUIRE(first_difference == "");
                  });
}

void ProductRig::check_same_bits_on_any_threads() const {
  for (const Isa isa : instruction_sets()) {
    const Tensor alone = run(isa, 1);
    for (const int threads : {2, 5})
      REQUIRE(std::memcmp(run(isa, threads).data, alone.data, alone.bytes()) == 0);
  }
}

}  // namespace sardonyx::cpu::testing
