#include <cstring>

#include "targets/cpu/gemm/packing.h"
#include "targets/cpu/product_rig.h"
#include "testing.h"

namespace sardonyx::cpu::testing {
namespace {

using enum DType;

ProductRig matmul(Tensor a, Tensor b, bool constant, Ending ending = Ending::None) {
  Shape result = a.shape;
  result.back() = b.shape.back();
  return {std::make_shared<ir::MatMul>(), std::move(a), std::move(b), result, {}, constant, ending};
}

void check(const ProductRig& rig) {
  const size_t last = rig.result.size() - 1;
  rig.check([&](const Shape& index) {
    Shape in_a = index, in_b = index;
    double sum = 0;
    for (int64_t k = 0; k < rig.a.shape[last]; ++k) {
      in_a[last] = in_b[last - 1] = k;
      sum += element(rig.a, in_a) * element(rig.b, in_b);
    }
    return sum;
  });
}

Tensor repeated(Tensor tensor, int axis, int64_t count) {
  tensor.shape[axis] = count;
  tensor.strides[axis] = 0;
  return tensor;
}

Tensor flipped(Tensor tensor, int axis) {
  tensor.data += (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.strides[axis] *= -1;
  return tensor;
}

TEST_CASE("MatMul is right for every shape of tile", "[matmul]") {
  const DType dtype = GENERATE(Float32, BFloat16, Float64, Int8);
  for (int64_t rows = 1; rows <= 14; ++rows) {
    for (const int64_t columns : {1, 7, 8, 16, 19, 24, 32, 47, 64, 100, 264}) {
      const int64_t depth = (rows + columns) % 9;
      check(matmul(small_integers(dtype, {rows, depth}), small_integers(dtype, {depth, columns}),
                   (rows + columns) % 3 != 0, static_cast<Ending>((rows + columns / 8) % 5)));
    }
  }
}

TEST_CASE("MatMul takes the largest bytes of either sign", "[matmul]") {
  const DType dtype = GENERATE(UInt8, Int8);
  for (const int64_t rows : {1, 2, 5, 13}) {
    const ProductRig rig = matmul(small_integers(dtype, {rows, 23}), small_integers(Int8, {23, 270}), true);
    for_each_index(rig.a.shape, [&](const Shape& index) {
      if (index[1] % 3 != 0) set_element(rig.a, index, dtype == UInt8 ? 255 : -128);
    });
    for (int64_t k = 0; k < 23; ++k) set_element(rig.b, {k, 7 + k / 12}, k < 12 ? 127 : -128);
    check(rig);
  }
}

TEST_CASE("MatMul takes every pair of dtypes with one compute type", "[matmul]") {
  const bool constant = GENERATE(true, false);
  const std::pair<DType, DType> pairs[] = {{Float16, Float16},
                                           {Float32, Float16},
                                           {BFloat16, Float32},
                                           {Float32, BFloat16},
                                           {Float8E4M3FN, Float8E5M2},
                                           {Float64, Float64},
                                           {UInt8, UInt8},
                                           {UInt8, Int8},
                                           {Int16, Int8},
                                           {Int4, Int16},
                                           {UInt16, UInt16},
                                           {Int32, Int8},
                                           {UInt32, UInt32},
                                           {Int64, Int64},
                                           {UInt64, UInt64}};
  for (const auto& [a, b] : pairs) {
    for (const int64_t rows : {1, 53}) {
      check(matmul(small_integers(a, {rows, 13}), small_integers(b, {13, 101}), constant));
    }
  }
}

TEST_CASE("MatMul reads through any strides", "[matmul]") {
  const bool constant = GENERATE(true, false);
  const DType dtype = GENERATE(Float32, Float16, Int16);
  const Shape left{2, 3, 7, 11}, right{2, 3, 11, 26};
  const Tensor as[] = {small_integers(dtype, left), small_integers(dtype, left, {1, 0, 3, 2}),
                       small_integers(dtype, left, {2, 0, 1, 3}, 5), flipped(small_integers(dtype, left), 3),
                       repeated(small_integers(dtype, left), 2, 7)};
  const Tensor plain = small_integers(dtype, right);
  const Tensor bs[] = {plain,
                       small_integers(dtype, right, {1, 0, 3, 2}, 1),
                       flipped(flipped(plain, 2), 0),
                       repeated(plain, 0, 2),
                       repeated(plain, 1, 3),
                       repeated(repeated(plain, 0, 2), 1, 3),
                       repeated(repeated(plain, 2, 11), 3, 26)};
  int turn = 0;
  for (const Tensor& a : as) {
    for (const Tensor& b : bs) check(matmul(a, b, constant, static_cast<Ending>(turn++ % 5)));
  }
}

TEST_CASE("MatMul is right across blocks, strips and pieces", "[matmul]") {
  const bool constant = GENERATE(true, false);
  const DType dtype = GENERATE(Float32, BFloat16, Int16);
  int turn = static_cast<int>(dtype) + constant;
  for (const Shape& s : {Shape{700, 20, 30}, {1, 300, 501}, {3, 4201, 50}, {50, 1101, 25}, {150, 3, 700}}) {
    check(matmul(small_integers(dtype, {s[0], s[1]}), small_integers(dtype, {s[1], s[2]}), constant,
                 static_cast<Ending>(turn++ % 5)));
  }
}

TEST_CASE("MatMul takes dot products where both factors run along the depth", "[matmul]") {
  const DType dtype = GENERATE(Float32, Float64);
  int turn = 0;
  for (const Shape& s : {Shape{1, 64, 1}, {1, 77, 203}, {5, 33, 19}, {301, 45, 1}, {40, 100, 3}}) {
    for (const bool constant : {false, true}) {
      check(matmul(small_integers(dtype, {2, s[0], s[1]}), small_integers(dtype, {2, s[1], s[2]}, {0, 2, 1}),
                   constant, static_cast<Ending>(turn++ % 5)));
    }
  }
}

TEST_CASE("MatMul wraps integers", "[matmul]") {
  for (const Isa isa : instruction_sets()) {
    const std::vector<int16_t> lowest(6, INT16_MIN);
    const Tensor pairs =
        matmul(Tensor::of(Int16, {1, 6}, lowest), Tensor::of(Int16, {6, 1}, lowest), true).run(isa, 1);
    CHECK(pairs.elements<int32_t>()[0] == INT32_MIN);  // 6 * 2^30
    const std::vector<uint8_t> highest(6, 255);
    const Tensor bytes =
        matmul(Tensor::of(UInt8, {1, 6}, highest), Tensor::of(UInt8, {6, 1}, highest), true).run(isa, 1);
    CHECK(bytes.elements<int32_t>()[0] == 6 * 255 * 255);
    const std::vector<int64_t> large{(int64_t{1} << 62) + 1, 3};
    const Tensor wide =
        matmul(Tensor::of(Int64, {1, 2}, large), Tensor::of(Int64, {2, 1}, large), false).run(isa, 1);
    CHECK(wide.elements<int64_t>()[0] == INT64_MIN + 10);
  }
}

TEST_CASE("MatMul keeps NaN through a clamp", "[matmul]") {
  const Tensor a = small_integers(Float32, {7, 5});
  set_element(a, {2, 1}, NAN);
  set_element(a, {6, 4}, INFINITY);
  check(matmul(a, small_integers(Float32, {5, 27}), true, Ending::BiasResidualClamp));
}

TEST_CASE("MatMul rounds to a narrow float after each step of its epilogue", "[matmul]") {
  // Sums of a few thousand are exact in float32, and full of ties in the narrow types.
  const Tensor a = small_integers(Float32, {40, 6});
  for (float& x : a.elements<float>()) x *= 341;
  set_element(a, {2, 1}, NAN);
  set_element(a, {6, 4}, INFINITY);
  set_element(a, {7, 0}, 30000);
  check(matmul(a, small_integers(Float32, {6, 51}), true,
               GENERATE(Ending::RoundedClamp, Ending::RoundedResidual)));
}

TEST_CASE("MatMul gives the same bits on any number of threads", "[matmul]") {
  const bool constant = GENERATE(true, false);
  for (const Shape& s : {Shape{300, 257, 130}, {1, 700, 1000}, {9, 5000, 100}, {600, 900, 1}}) {
    matmul(fractions({s[0], s[1]}), fractions({s[1], s[2]}), constant).check_same_bits_on_any_threads();
  }
}

TEST_CASE("Packed weights replace their source, and can rebuild it", "[matmul]") {
  const auto fresh = [] { return fractions({130, 203}); };
  ir::Graph graph;
  ir::Storage storage{ir::Storage::Kind::Constant, Float32, {130, 203}};
  storage.constant = std::make_shared<ir::Constant>(fresh());
  const std::weak_ptr<Buffer> source = storage.constant->tensor().buffer;
  const ir::Value weights = graph.add_storage(storage);
  const GemmTypes types(Float32, Float32, host_machine());
  ThreadPool pool(1);

  const MatrixLayout part{{}, {}, 130, 200, {203, 1}}, transposed{{}, {}, 203, 130, {1, 203}};
  pack_constant(weights, part, types, 16, pool);
  CHECK(!source.expired());
  const auto panels = pack_constant(weights, transposed, types, 16, pool);
  CHECK(source.expired());
  CHECK(pack_constant(weights, transposed, types, 16, pool) == panels);
  CHECK(std::memcmp(storage.constant->tensor().data, fresh().data, fresh().bytes()) == 0);
}

}  // namespace
}  // namespace sardonyx::cpu::testing
