// The rig that the kernels' tests share.
#include "targets/cpu/kernel_rig.h"

#include <cmath>
#include <cstring>

#include "testing.h"

namespace sardonyx::cpu::rig {
namespace {

std::byte* address(const Tensor& tensor, int64_t position) {
  int64_t offset = 0;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    offset += position % tensor.shape[axis] * tensor.strides[axis];
    position /= tensor.shape[axis];
  }
  return tensor.data + offset * size_of(tensor.dtype);
}

std::shared_ptr<runtime::Target> create_target(Isa isa, int threads) {
  const Setting setting("SARDONYX_ISA", name_of(isa));
  return runtime::create_target("cpu", threads);
}

}  // namespace

std::vector<DType> real_dtypes() {
  std::vector<DType> dtypes;
  for (int code = 1; code < kDTypeCount; ++code) {
    if (is_real(dtype_from_code(code))) dtypes.push_back(dtype_from_code(code));
  }
  return dtypes;
}

Number get(const Tensor& tensor, int64_t position) {
  return load_number(tensor.dtype, address(tensor, position));
}

void set(const Tensor& tensor, int64_t position, Number number) {
  store_number(convert(number, tensor.dtype, {.saturate = false}), address(tensor, position));
}

Shape coordinates(const Shape& shape, int64_t position) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return index;
}

bool agree(Number a, Number b) {
  return a == b || (a.dtype == b.dtype && is_float(a.dtype) &&
                    (a.real() == b.real() || (std::isnan(a.real()) && std::isnan(b.real()))));
}

void expect(const Tensor& actual, const std::function<Number(int64_t)>& definition) {
  for (int64_t position = 0, size = actual.size(); position < size; ++position) {
    const Number got = get(actual, position), wanted = definition(position);
    if (agree(got, wanted)) continue;
    FAIL(cat(actual, " at ", coordinates(actual.shape, position), " is ", got.real(), ", not ", wanted.dtype,
             " ", wanted.real()));
  }
  SUCCEED();
}

int64_t Source::between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
}

double Source::uniform(double low, double high) {
  return low + (high - low) * std::ldexp(static_cast<double>(engine_()), -32);
}

Shape Source::shape(int rank, int64_t most) {
  Shape extents;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t extent =
        std::min(most, pick<int64_t>({1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 64, 100, 300, 1100, 4500}));
    extents.insert(extents.begin() + between(0, axis), extent);
    most /= extent;
  }
  return extents;
}

Tensor Source::tensor(DType dtype, const Shape& shape, const std::function<Number()>& element) {
  const bool dense = between(0, 1);
  std::vector<size_t> order;  // from the innermost axis out
  const bool permuted = !dense && between(0, 1);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    order.insert(order.begin() + (permuted ? between(0, axis) : 0), axis);
  }
  Shape strides(shape.size());
  int64_t size = 1, first = 0;
  for (const size_t axis : order) {
    const int64_t step = dense ? 1 : pick<int64_t>({1, 1, 1, 1, 0, 2, -1});
    strides[axis] = step * size;
    if (step < 0) first += std::max<int64_t>(shape[axis] - 1, 0) * size;
    if (step != 0)
      size = size * std::max<int64_t>(shape[axis], 1) * std::abs(step) + (dense ? 0 : between(0, 3) / 3);
  }
  Tensor result = Tensor::empty(dtype, {size});
  for (int64_t i = 0; i < size; ++i) set(result, i, element());
  result.shape = shape;
  result.strides = strides;
  result.data += first * size_of(dtype);
  return result;
}

Tensor Source::small_integers(DType dtype, const Shape& shape, bool specials) {
  return tensor(dtype, shape, [&] {
    if (dtype == DType::Float8E8M0) return Number::of(int64_t{1} << between(0, 3));
    if (specials && is_float(dtype) && between(0, 60) == 0)
      return Number::of(pick<double>({NAN, HUGE_VAL, -HUGE_VAL, -0.0}));
    return Number::of(between(-5, 6));
  });
}

Argument argument_for(const Tensor& tensor) {
  return {tensor.dtype, tensor.shape, tensor.strides, tensor.data, !tensor.buffer, kFirstIndex};
}

void run(const Call& call, Isa isa) {
  ir::Graph graph;
  ir::Node node{.primitive = call.primitive, .program = call.program};
  Launch launch{.sizes = call.sizes};
  const auto bind = [&](const std::vector<Tensor>& tensors, ir::Values& values,
                        std::vector<Argument>& arguments) {
    for (const Tensor& tensor : tensors) {
      values.push_back(
          graph.add_storage({ir::Storage::Kind::Input, tensor.dtype, ir::to_dims(tensor.shape)}));
      arguments.push_back(argument_for(tensor));
    }
  };
  bind(call.inputs, node.inputs, launch.inputs);
  bind(call.outputs, node.outputs, launch.outputs);
  bind(call.operands, node.operands, launch.operands);
  if (call.outputs[0].size() == 0) return;

  static const auto kept_alive = ThreadPool::shared(3);
  std::vector<std::string> results[2];
  for (int attempt = 0; attempt < 2; ++attempt) {
    for (const Tensor& output : call.outputs) std::memset(output.buffer->data, 0x55, output.buffer->bytes);
    const auto target = create_target(isa, attempt == 0 ? 1 : 3);
    const ir::Node* nodes[] = {&node};
    run_once(*target, *target->compile(nodes)[0], launch);
    for (const Tensor& output : call.outputs) {
      results[attempt].emplace_back(reinterpret_cast<const char*>(output.buffer->data), output.buffer->bytes);
    }
  }
  if (results[0] != results[1]) FAIL("the result depends on the number of threads");
}

}  // namespace sardonyx::cpu::rig
