// The engine from operator graph to results, without Python.
#include "runtime/session.h"

#include <numeric>
#include <thread>

#include "core/error.h"
#include "testing.h"

namespace sardonyx::runtime {
namespace {

// y = (x @ w)[positions of its nonzero elements], so a run crosses several plans.
std::shared_ptr<const ir::OperatorGraph> graph() {
  ir::OperatorGraphBuilder builder;
  const auto add = [&](const char* op_type, const std::vector<std::string>& inputs,
                       const std::string& output) {
    builder.add_node({.name = output, .op_type = op_type, .opset = 13, .version = 13}, inputs, {output});
  };
  builder.add_input("x");
  builder.add_initializer("w",
                          std::make_shared<ir::Constant>(Tensor::of<float>(DType::Float32, {2, 1}, {1, -1})));
  add("GatherND", {"positive", "rows"}, "y");
  add("Transpose", {"found"}, "rows");
  add("NonZero", {"positive"}, "found");
  add("Relu", {"product"}, "positive");
  add("MatMul", {"x", "w"}, "product");
  builder.add_output("y");
  return builder.finish(false);
}

// Row i is (i, 2), so the results are 1, 2, ..., rows - 3.
bool runs_right(Session& session, int64_t rows) {
  std::vector<float> elements(rows * 2, 2);
  for (int64_t i = 0; i < rows; ++i) elements[2 * i] = static_cast<float>(i);
  const Feed feeds[] = {{session.graph().inputs[0], Tensor::of(DType::Float32, {rows, 2}, elements)}};
  const Tensor result = session.run(feeds).at(0).tensor();
  std::vector<float> expected(std::max<int64_t>(rows - 3, 0));
  std::iota(expected.begin(), expected.end(), 1.0f);
  const auto got = result.elements<float>();
  return std::equal(got.begin(), got.end(), expected.begin(), expected.end());
}

TEST_CASE("plans are reused across sizes, computed ones too") {
  Session session(graph(), {.optimize = GENERATE(true, false)});
  REQUIRE(runs_right(session, 10));
  const int64_t lowerings = session.lowerings();
  for (const int64_t rows : {5, 70, 100000}) CHECK(runs_right(session, rows));
  CHECK(session.lowerings() == lowerings);
  for (const int64_t rows : {0, 1, 4}) CHECK(runs_right(session, rows));
}

TEST_CASE("threads share a session", "[threads]") {
  Session session(graph(), {.threads = 2});
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads(4);
  for (size_t t = 0; t < threads.size(); ++t) {
    threads[t] = std::thread([&, t] {
      for (size_t i = 0; i < 60; ++i)
        wrong += !runs_right(session, i % 20 == t ? 60000 : static_cast<int64_t>(i * t % 9));
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
}

TEST_CASE("an error names its node") {
  Session session(graph(), {});
  const Feed feeds[] = {{session.graph().inputs[0], Tensor::of<float>(DType::Float32, {1, 3}, {1, 2, 3})}};
  CHECK_THROWS_WITH(
      session.run(feeds),
      "node 'product' (MatMul, opset 13): inner sizes differ: A is float32[1, 3], B is float32[2, 1]");
}

}  // namespace
}  // namespace sardonyx::runtime
