// Gather, Scatter and NonZero, against their definitions.
#include <cmath>

#include "ir/fused/nonzero.h"
#include "targets/cpu/kernel_rig.h"
#include "testing.h"

namespace sardonyx::cpu::rig {
namespace {

using ir::Reduction;

// An array [s..., d1..dk] whose s axes are each either its own or broadcast, and k indices for it.
struct Indexed {
  Shape walked;
  Shape extents;
  Tensor storage;
  Tensor view;
  std::vector<Tensor> indices;

  Indexed(Source& source, DType dtype, int rank, int64_t most) : walked(source.shape(rank, most)) {
    extents.resize(source.pick<size_t>({1, 1, 2, 3}));
    for (int64_t& extent : extents) extent = source.between(1, 4);
    Shape own = walked;
    for (int64_t& extent : own) extent = source.between(0, 1) ? extent : 1;
    // The indexed axes are outermost in memory, as an embedding's are, or innermost.
    const bool outermost = source.between(0, 1);
    Shape shape = own;
    shape.insert(outermost ? shape.begin() : shape.end(), extents.begin(), extents.end());
    view = storage = Tensor::empty(dtype, shape);
    if (outermost) std::rotate(view.strides.begin(), view.strides.end() - rank, view.strides.end());
    view.shape = walked;
    view.shape.insert(view.shape.end(), extents.begin(), extents.end());
    const bool everywhere = source.between(0, 2) == 0;
    for (const int64_t extent : extents) {
      indices.push_back(source.tensor(source.pick<DType>({DType::Int32, DType::Int64}), walked,
                                      [&] { return Number::of(source.between(-extent, extent - 1)); }));
    }
    for (int axis = 0; axis < rank; ++axis) {
      if (own[axis] == 1) view.strides[axis] = 0;
      for (Tensor& index : indices) index.strides[axis] *= own[axis] == 1 || everywhere;
    }
  }

  int64_t position(int64_t step) const {
    int64_t result = step;
    for (size_t k = 0; k < extents.size(); ++k) {
      result = result * extents[k] + (get(indices[k], step).bits + extents[k]) % extents[k];
    }
    return result;
  }
};

TEST_CASE("Gather picks elements and runs", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(1);
  for (int trial = 0; trial < 200; ++trial) {
    const auto dtype = source.pick<DType>({DType::UInt8, DType::Int16, DType::Float32, DType::Int64});
    const Indexed data(source, dtype, trial % 4, trial % 25 == 2 ? 20000 : 2500);
    for (int64_t i = data.storage.size(); i-- > 0;) set(data.storage, i, Number::of(i));
    Call call{std::make_shared<ir::Gather>(), data.indices, {Tensor::empty(dtype, data.walked)}};
    call.inputs.insert(call.inputs.begin(), data.view);
    INFO(cat(name_of(isa), " trial ", trial));
    run(call, isa);
    expect(call.outputs[0], [&](int64_t i) { return get(data.view, data.position(i)); });
  }
}

TEST_CASE("Scatter applies its updates in order", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(2);
  const std::pair<Reduction, ScalarOp> ops[] = {{Reduction::Replace, ScalarOp::Load},
                                                {Reduction::Sum, ScalarOp::Add},
                                                {Reduction::Product, ScalarOp::Multiply},
                                                {Reduction::Max, ScalarOp::Maximum},
                                                {Reduction::Min, ScalarOp::Minimum}};
  for (int trial = 0; trial < 200; ++trial) {
    auto scatter = std::make_shared<ir::Scatter>();
    const auto [op, function] = ops[trial % 5];
    scatter->op = op;
    const auto dtype =
        source.pick<DType>({DType::Int8, DType::Bool, DType::Float16, DType::Float32, DType::Int64});
    const Indexed target(source, dtype, trial % 4, trial % 33 == 2 ? 40000 : 2000);
    const Tensor initial = source.small_integers(dtype, target.storage.shape);
    const Tensor updates = source.small_integers(dtype, target.walked, true);
    Call call{scatter, target.indices, {target.storage, target.view}};
    call.inputs.insert(call.inputs.begin(), {initial, updates});
    INFO(cat(name_of(isa), " trial ", trial));
    run(call, isa);

    const Tensor expected = Tensor::empty(dtype, initial.shape);
    for (int64_t i = expected.size(); i-- > 0;) set(expected, i, get(initial, i));
    Tensor view = target.view;
    view.data = expected.data;
    for (int64_t i = 0, count = updates.size(); i < count; ++i) {
      const Number both[] = {get(view, target.position(i)), get(updates, i)};
      set(view, target.position(i), op == Reduction::Replace ? both[1] : evaluate(function, both));
    }
    expect(target.storage, [&](int64_t i) { return get(expected, i); });
  }
}

TEST_CASE("Scatter multiplies complex numbers", "[cpu]") {
  auto scatter = std::make_shared<ir::Scatter>();
  scatter->op = Reduction::Product;
  const Tensor result = Tensor::empty(DType::Complex64, {1});
  Tensor view = result;
  view.shape = {2, 1};
  view.strides = {0, 1};
  run({scatter,
       {Tensor::of<float>(DType::Complex64, {1}, {1, 2}),
        Tensor::of<float>(DType::Complex64, {2}, {3, 4, 0, 1}),
        Tensor::of<int64_t>(DType::Int64, {2}, {0, -1})},
       {result, view}},
      best_isa());
  const auto* parts = reinterpret_cast<const float*>(result.data);
  CHECK((parts[0] == -10 && parts[1] == -5));
}

TEST_CASE("an index out of range is an error that names it", "[cpu]") {
  const int64_t index = GENERATE(as<int64_t>(), 3, -4, INT64_MAX, INT64_MIN);
  Tensor data = Tensor::of<float>(DType::Float32, {1, 3}, {1, 2, 3});
  const Tensor indices = Tensor::of<int64_t>(DType::Int64, {1}, {index}),
               one = Tensor::empty(DType::Float32, {1});
  const Tensor result = Tensor::empty(DType::Float32, {1, 3});
  const std::string message = cat("an index into an axis of size 3 must be from -3 to 2, got ", index);
  CHECK_THROWS_WITH(run({std::make_shared<ir::Gather>(), {data, indices}, {one}}, best_isa()), message);
  CHECK_THROWS_WITH(
      run({std::make_shared<ir::Scatter>(), {data, one, indices}, {result, result}}, best_isa()), message);
}

TEST_CASE("NonZero lists what CountNonZero counts, and never more than it has room for", "[cpu]") {
  const Isa isa = GENERATE(from_range(instruction_sets()));
  Source source(3);
  const std::vector<DType> dtypes = real_dtypes();
  for (int trial = 0; trial < 130; ++trial) {
    const auto rarity = source.pick<int64_t>({0, 1, 300});
    const Tensor x = source.tensor(
        dtypes[trial % dtypes.size()], source.shape(1 + trial % 5, trial % 12 == 1 ? 90000 : 9000), [&] {
          return Number::of(source.between(0, rarity) ? source.pick<double>({0, -0.0})
                                                      : source.pick<double>({1, -2, NAN}));
        });
    Shape listed;
    for (int64_t i = 0, size = x.size(); i < size; ++i) {
      if (get(x, i).real() == 0) continue;
      for (const int64_t coordinate : coordinates(x.shape, i)) listed.push_back(coordinate);
    }
    INFO(cat(name_of(isa), " trial ", trial, ": ", x, " with strides ", x.strides));
    const int64_t count = std::ssize(listed) / x.rank();
    const Tensor counted = Tensor::empty(DType::Int64, {});
    run({std::make_shared<ir::CountNonZero>(), {x}, {counted}}, isa);
    REQUIRE(get(counted, 0).bits == count);

    const Tensor room = Tensor::empty(trial % 2 ? DType::Int32 : DType::Int64, {count + 1, x.rank()});
    const Tensor y = room.narrowed(0, 0, trial % 3 ? count : count / 2);
    run({std::make_shared<ir::NonZero>(), {x}, {y}}, isa);
    expect(y, [&](int64_t i) { return Number{y.dtype, listed[i]}; });
    if (y.size() > 0) CHECK((get(room, y.size()).bits & 0xffff) == 0x5555);
  }
}

}  // namespace
}  // namespace sardonyx::cpu::rig
