#include <numeric>
#include <random>

#include "targets/cpu/product_rig.h"
#include "testing.h"

namespace sardonyx::cpu::testing {
namespace {

using enum DType;

struct Window {
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;
  int64_t after = 0;
};

// The last window serves any further axes.
ProductRig conv(Tensor x, Tensor weights, const std::vector<Window>& windows, Ending ending = Ending::None) {
  auto primitive = std::make_shared<ir::Conv>();
  primitive->groups = weights.shape.back() == 0 ? 1 : x.shape.back() / weights.shape.back();
  primitive->allows_transforms = true;
  Shape result{x.shape[0]}, pads;
  for (size_t i = 1; i + 1 < x.shape.size(); ++i) {
    const Window& window = windows[std::min(i, windows.size()) - 1];
    const int64_t room =
        x.shape[i] + window.before + window.after - (weights.shape[i] - 1) * window.dilation - 1;
    result.push_back(std::max<int64_t>(room, 0) / window.stride + 1);
    primitive->strides.push_back(window.stride);
    primitive->dilations.push_back(window.dilation);
    pads.push_back(window.before);
  }
  result.push_back(weights.shape[0]);
  return {primitive, std::move(x), std::move(weights), result, pads, true, ending};
}

// Weights that Winograd's guard takes: none is zero, and no filter is all whole numbers.
Tensor halves(DType dtype, const Shape& shape) {
  Tensor weights = small_integers(dtype, shape);
  for_each_index(shape,
                 [&](const Shape& index) { set_element(weights, index, element(weights, index) + 0.5); });
  return weights;
}

std::vector<double> row_major(const Tensor& tensor) {
  std::vector<double> elements;
  for_each_index(tensor.shape, [&](const Shape& index) { elements.push_back(element(tensor, index)); });
  return elements;
}

void check(const ProductRig& rig, double tolerance = 0) {
  const auto& primitive = static_cast<const ir::Conv&>(*rig.primitive);
  const size_t last = rig.result.size() - 1;
  const int64_t channels = rig.b.shape[last], filters = rig.b.shape[0] / primitive.groups;
  // The sums are most of these tests' time under an emulator or a sanitizer, so they are taken on plain
  // arrays.
  const std::vector<double> x = row_major(rig.a), weights = row_major(rig.b), padding(channels);
  const Shape window(rig.b.shape.begin() + 1, rig.b.shape.end() - 1);
  const auto sum_at = [&](const Shape& index) {
    double sum = 0;
    const double* weight = weights.data() + index[last] * element_count(window) * channels;
    for_each_index(window, [&](const Shape& tap) {
      bool inside = true;
      int64_t pixel = index[0];
      for (size_t i = 0; i < tap.size(); ++i) {
        const int64_t at =
            index[i + 1] * primitive.strides[i] + tap[i] * primitive.dilations[i] - rig.sizes[i];
        inside &= at >= 0 && at < rig.a.shape[i + 1];
        pixel = pixel * rig.a.shape[i + 1] + at;
      }
      const double* from =
          inside ? x.data() + pixel * rig.a.shape[last] + index[last] / filters * channels : padding.data();
      sum = std::inner_product(from, from + channels, weight, sum);
      weight += channels;
    });
    return sum;
  };
  rig.check(sum_at, tolerance);
}

// ONNX's order in memory: the channels come second.
std::vector<int> channels_first(size_t rank) {
  std::vector<int> order{0, static_cast<int>(rank) - 1};
  for (size_t i = 1; i + 1 < rank; ++i) order.push_back(static_cast<int>(i));
  return order;
}

TEST_CASE("Conv is right on drawn geometries", "[conv]") {
  std::minstd_rand random(7);
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const DType dtypes[] = {Float32, Float32, Float32, BFloat16, Float16, Float64, Int8, Int32, Int64};
  for (int turn = 0; turn < 600; ++turn) {
    const DType dtype = dtypes[random() % std::size(dtypes)];
    const int64_t rank = pick({1, 2, 2, 3}), groups = pick({1, 1, 2, 3, 9});
    const int64_t channels = pick({1, 1, 3, 4, groups == 1 ? 17 : 2, turn % 20 == 0 ? 0 : 1});
    Shape x{pick({1, 2})}, weights{groups * pick({1, 1, 2, 4, groups == 1 ? 27 : 9})};
    std::vector<Window> windows;
    for (int64_t i = 0; i < rank; ++i) {
      x.push_back(pick({1, 2, 5, rank == 3 ? 3 : 11, turn % 20 == 1 ? 0 : 4}));
      weights.push_back(pick({1, 1, 2, 3, rank == 3 ? 2 : 5}));
      windows.push_back({pick({1, 1, 2, 3}), pick({1, 1, 2}), pick({0, 0, 1, 2, -1}), pick({0, 1, 3})});
    }
    x.push_back(groups * channels);
    weights.push_back(channels);
    const std::vector<int> order = channels_first(x.size()), plain;
    ProductRig rig = conv(small_integers(dtype, x, pick({0, 1}) ? order : plain, pick({0, 0, 3})),
                          small_integers(dtype, weights, pick({0, 1}) ? order : plain), windows,
                          static_cast<Ending>(random() % 5));
    rig.constant = pick({0, 1, 1});
    check(rig);
  }
}

TEST_CASE("Depthwise Conv is right for each size of kernel and line", "[conv]") {
  int turn = 0;
  for (const int64_t taps : {3, 4, 5, 7}) {
    for (const int64_t stride : {1, 2}) {
      for (const int64_t width : {4, 6, 7, 10, 13, 31}) {
        check(conv(small_integers(Float32, {1, 3, width, 35}), small_integers(Float32, {35, 3, taps, 1}),
                   {{1, 1, 1, 1}, {stride, 1, taps / 2, taps / 2}}, static_cast<Ending>(turn++ % 5)));
      }
    }
  }
  check(conv(small_integers(Float32, {2, 200, 64}), small_integers(Float32, {64, 3, 1}), {{1, 1, 2, 0}},
             Ending::BiasThenAbs));
}

TEST_CASE("Dilated depthwise Conv is right at any length of line", "[conv]") {
  int turn = 0;
  for (const int64_t dilation : {2, 3, 9}) {
    for (const int64_t before : {-1, 0, 2, 9}) {
      check(conv(small_integers(turn % 3 ? Float32 : Int32, {2, 131, 83}),
                 small_integers(turn % 3 ? Float32 : Int32, {83, 3, 1}), {{1, dilation, before, dilation}},
                 static_cast<Ending>(turn % 5)));
      ++turn;
    }
  }
}

TEST_CASE("Small groups share a vector, but not their infinities", "[conv]") {
  int turn = 0;
  for (const int64_t group : {2, 4, 8}) {
    for (const int64_t groups : {3, 8, 5, 7}) {
      const Tensor x = small_integers(turn % 3 ? Float32 : BFloat16, {1, 4, 19, groups * group});
      set_element(x, {0, 1, 5, group}, INFINITY);
      check(conv(x, small_integers(x.dtype, {groups * group, 3, 3, group}), {{1 + turn / 2 % 2, 1, 1, 1}},
                 static_cast<Ending>(turn % 5)));
      ++turn;
    }
  }
}

TEST_CASE("Conv is right across blocks and pieces", "[conv]") {
  const DType dtype = GENERATE(Float32, Float16, Int8);
  check(conv(small_integers(dtype, {2, 37, 41, 3}, channels_first(4)), small_integers(dtype, {16, 5, 5, 3}),
             {{2, 1, 2, 2}}, Ending::BiasResidualClamp));
  check(conv(small_integers(dtype, {1, 7, 900}), small_integers(dtype, {48, 5, 900}), {{1, 1, 1, 1}},
             Ending::BiasThenAbs));
  check(conv(small_integers(dtype, {1, 9, 20, 9}), small_integers(dtype, {30, 3, 3, 9}), {{1, 7, 7, 7}}));
  check(conv(small_integers(dtype, {1, 4, 2200}), small_integers(dtype, {24, 2, 2200}), {{}}));
  check(conv(small_integers(dtype, {1, 3000, 2}), small_integers(dtype, {3, 4, 2}), {{1, 1, 3, 0}}));
}

TEST_CASE("Winograd agrees with the definition", "[conv]") {
  struct Case {
    Shape x;
    int64_t filters;
    Window window;
    std::string algorithm;
  };
  const Case cases[] = {{{1, 7, 7, 100}, 50, {1, 1, 1, 1}, "Winograd F(4)"},
                        {{2, 9, 14, 35}, 27, {1, 1, 0, 3}, "Winograd F(4)"},
                        {{3, 30, 21, 17}, 40, {1, 1, -1, 1}, "Winograd F(4)"},
                        {{80, 3, 3, 20}, 16, {1, 1, 1, 1}, "Winograd F(4)"},
                        {{9, 2, 6, 70}, 64, {1, 1, 1, 1}, "Winograd F(2)"},
                        {{40, 2, 5, 48}, 33, {1, 1, 1, 1}, "Winograd F(2)"}};
  int turn = 0;
  for (const DType dtype : {Float32, BFloat16, Float16}) {
    for (const Case& c : cases) {
      ProductRig rig =
          conv(small_integers(dtype, c.x, {}, turn % 2), halves(dtype, {c.filters, 3, 3, c.x[3]}), {c.window},
               static_cast<Ending>(turn % 5));
      ++turn;
      std::string algorithm;
      rig.run(Isa::Baseline, 1, &algorithm);
      if (dtype == Float32) CHECK(algorithm == c.algorithm);
      check(rig, 2e-3);
    }
  }
}

TEST_CASE("Winograd keeps NaN and infinity where the definition has them", "[conv]") {
  const Ending ending = GENERATE(Ending::None, Ending::BiasResidualClamp, Ending::BiasThenAbs);
  const Tensor weights = halves(Float32, {24, 3, 3, 24});
  for (int64_t i = 0; i < 49; ++i) {
    const Tensor x = small_integers(Float32, {1, 7, 7, 24});
    set_element(x, {0, i / 7, i % 7, i % 24}, i % 2 ? INFINITY : NAN);
    const ProductRig rig = conv(x, weights, {{1, 1, 1, 1}}, ending);
    std::string algorithm;
    rig.run(Isa::Baseline, 1, &algorithm);
    REQUIRE(algorithm == "Winograd F(4)");
    check(rig, 2e-3);
  }
}

TEST_CASE("Winograd along lines agrees with the definition", "[conv]") {
  struct Case {
    Shape x;
    Shape weights;
    std::vector<Window> windows;
    int outputs;
  };
  const Case cases[] = {{{2, 301, 35}, {50, 3, 35}, {{1, 1, 1, 1}}, 6},
                        {{1, 403, 32}, {41, 7, 32}, {{1, 3, 9, 9}}, 5},
                        {{1, 290, 19}, {32, 11, 19}, {{1, 5, 50, -2}}, 5},
                        {{1, 9, 23, 24}, {27, 5, 5, 24}, {{1, 1, 2, 2}}, 4},
                        {{3, 9, 22, 17}, {64, 3, 3, 17}, {{2, 2, 2, 2}, {1, 2, 2, 2}}, 6},
                        {{1, 9, 79, 3}, {80, 7, 7, 3}, {{2, 1, 3, 3}}, 5},
                        {{2, 397, 24}, {40, 10, 24}, {{3, 2, 4, 0}}, 5},
                        {{2, 397, 24}, {40, 13, 24}, {{2, 1, 0, 7}}, 5},
                        {{70, 9, 16}, {96, 6, 16}, {{1, 1, -1, 0}}, 3}};
  int turn = 0;
  for (const DType dtype : {Float32, BFloat16, Float16}) {
    for (const Case& c : cases) {
      const Tensor x = small_integers(dtype, c.x, {}, turn % 2);
      if (turn % 4 == 1) set_element(x, Shape(c.x.size(), 0), INFINITY);
      ProductRig rig = conv(x, halves(dtype, c.weights), c.windows, static_cast<Ending>(turn % 5));
      ++turn;
      std::string algorithm;
      rig.run(Isa::Baseline, 1, &algorithm);
      if (dtype == Float32) CHECK(algorithm == "Winograd F(" + std::to_string(c.outputs) + ") along lines");
      check(rig, 2e-3);
    }
  }
}

TEST_CASE("Conv of bytes is exact where a saturating product is not", "[conv][bytes]") {
  std::minstd_rand random(3);
  for (const Shape& shape : {Shape{21, 1, 1, 300}, {40, 1, 1, 36}, {9, 2, 2, 70}, {20, 3, 5, 3}}) {
    for (const unsigned period : {1, 100}) {
      const Tensor x = small_integers(UInt8, {1, 5, 7, shape.back()}), weights = small_integers(Int8, shape);
      for_each_index(x.shape,
                     [&](const Shape& index) { set_element(x, index, random() % period ? 99 : 255); });
      for_each_index(shape,
                     [&](const Shape& index) { set_element(weights, index, random() % 3 ? -128 : 127); });
      check(conv(x, weights, {{1, 1, shape[1] - 1, 0}}));
    }
  }
}

TEST_CASE("Conv multiplies its padding like any other zero", "[conv]") {
  for (const int64_t channels : {1, 16}) {
    const Tensor weights = small_integers(Float32, {16, 3, 3, channels});
    set_element(weights, {3, 0, 0, 0}, INFINITY);
    check(conv(small_integers(Float32, {1, 8, 8, 16}), weights, {{1, 1, 1, 1}}), 1e-3);
    check(conv(small_integers(Float32, {1, 8, 8, 16}), weights, {{1, 9, 9, 9}}));
  }
}

TEST_CASE("Conv gives the same bits on any number of threads", "[conv]") {
  for (const Shape& weights :
       {Shape{40, 3, 3, 48}, {48, 5, 5, 1}, {96, 1, 1, 48}, {24, 2, 2, 12}, {64, 1, 5, 48}}) {
    conv(fractions({2, 23, 30, 48}), fractions(weights), {{1, 1, 1, 1}}).check_same_bits_on_any_threads();
  }
}

}  // namespace
}  // namespace sardonyx::cpu::testing
