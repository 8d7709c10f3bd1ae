// The kernels that a target may decline, against the same operators in plain primitives and float64.
#include <cmath>
#include <set>

#include "runtime/session.h"
#include "targets/cpu/kernel_rig.h"
#include "testing.h"

namespace sardonyx::cpu {
namespace {

std::set<std::string, std::less<>> compiled;  // the primitives of the latest "watched" run

// The CPU target. "watched" notes what it compiles; "plain" declines all that it may.
class Wrapper final : public runtime::Target {
 public:
  Wrapper(bool is_plain, int threads) : is_plain_(is_plain), cpu_(runtime::create_target("cpu", threads)) {}

  Device device() const override { return {}; }
  bool accepts(const ir::Primitive& primitive, const ir::Values& inputs) const override {
    return !is_plain_ && cpu_->accepts(primitive, inputs);
  }
  std::optional<ir::ByteTypes> preferred_bytes() const override {
    return is_plain_ ? std::nullopt : cpu_->preferred_bytes();
  }
  void rewrite(ir::Graph& graph) const override {
    if (!is_plain_) cpu_->rewrite(graph);
  }
  std::vector<std::unique_ptr<runtime::Kernel>> compile(std::span<const ir::Node* const> nodes) override {
    for (const ir::Node* node : nodes) compiled.emplace(node->primitive->name());
    return cpu_->compile(nodes);
  }
  std::shared_ptr<Buffer> allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  std::unique_ptr<runtime::Stream> create_stream() override { return cpu_->create_stream(); }

 private:
  bool is_plain_;
  std::shared_ptr<Target> cpu_;
};

runtime::TargetRegistration wrapper(const char* name, bool is_plain) {
  return {name,
          [=] {
            return runtime::TargetInfo{name, true};
          },
          [=](const runtime::TargetOptions& options) {
            return std::make_shared<Wrapper>(is_plain, options.threads);
          }};
}
const runtime::TargetRegistration kWrappers[] = {wrapper("watched", false), wrapper("plain", true)};

// A model in the making. Each function gives the name of the value that it adds.
class Model {
 public:
  using Attributes = std::map<std::string, ir::AttributeValue>;

  Tensor drawn(const Shape& shape, double low = -1, double high = 1, DType dtype = DType::Float32) {
    const Tensor tensor = Tensor::empty(dtype, shape);
    for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
      store_number(convert(Number::of(source_.uniform(low, high)), dtype), tensor.data + i * size_of(dtype));
    }
    return tensor;
  }
  std::string input(const Tensor& tensor) {
    inputs_.push_back(tensor);
    builder_.add_input(next_name());
    return last_;
  }
  std::string constant(const Tensor& tensor) {
    builder_.add_initializer(next_name(), std::make_shared<ir::Constant>(tensor));
    return last_;
  }
  std::string input(const Shape& shape) { return input(drawn(shape)); }
  std::string weights(const Shape& shape) { return constant(drawn(shape, -0.3, 0.3)); }
  std::string node(const char* op_type, const std::vector<std::string>& inputs,
                   const Attributes& attributes = {}, const char* domain = "") {
    ir::OperatorNode node{.domain = domain, .op_type = op_type, .opset = 23, .version = 23};
    for (const auto& [name, value] : attributes) node.attributes[name] = {value};
    builder_.add_node(std::move(node), inputs, {next_name()});
    return last_;
  }

  // The last value comes from `primitive`, is right to a share of its largest element, and has the same bits
  // on one thread and on three.
  void check(const char* primitive, double tolerance = 1e-5, Features features = 0) {
    builder_.add_output(last_);
    graph_ = builder_.finish(false);
    const Tensor expected = run({.target = "plain", .optimize = false, .precision = DType::Float64});
    on_each_machine(features, [&](Isa) {
      compiled.clear();
      const Tensor actual = run({.target = "watched", .threads = 1});
      REQUIRE(compiled.contains(primitive));
      REQUIRE(actual.shape == expected.shape);
      double largest = 0, error = 0;
      for (int64_t i = 0, count = actual.size(); i < count; ++i) {
        const double want = element(expected, i), difference = std::abs(element(actual, i) - want);
        largest = std::max(largest, std::abs(want));
        error = std::isnan(difference) ? INFINITY : std::max(error, difference);
      }
      CHECK(error <= tolerance * largest);
      const Tensor shared = run({.target = "watched", .threads = 3});
      CHECK(std::equal(actual.data, actual.data + actual.bytes(), shared.data));
    });
  }

 private:
  static double element(const Tensor& dense, int64_t i) {
    return load_number(dense.dtype, dense.data + i * size_of(dense.dtype)).real();
  }
  const std::string& next_name() { return last_ = std::to_string(names_++); }
  Tensor run(runtime::SessionOptions options) const {
    std::vector<runtime::Feed> feeds;
    for (size_t i = 0; i < inputs_.size(); ++i) feeds.push_back({graph_->inputs[i], inputs_[i]});
    return runtime::Session(graph_, std::move(options)).run(feeds).at(0).tensor();
  }

  rig::Source source_{1};
  ir::OperatorGraphBuilder builder_;
  std::shared_ptr<const ir::OperatorGraph> graph_;
  std::vector<Tensor> inputs_;
  std::string last_;
  int names_ = 0;
};

TEST_CASE("Attention is right for any lengths, widths and masks", "[fused]") {
  const auto [queries, keys, width] = GENERATE(table<int64_t, int64_t, int64_t>(
      {{1, 1, 1}, {1, 300, 64}, {3, 17, 24}, {13, 64, 32}, {37, 37, 5}, {70, 131, 16}}));
  const std::string mask = GENERATE("none", "causal", "added", "chosen");
  const double softcap = (queries + std::ssize(mask)) % 2 ? 0.25 : 0;
  CAPTURE(queries, keys, width, mask);
  Model m;
  std::vector inputs = {m.input({1, 4, queries, width}), m.input({1, 2, keys, width}),
                        m.input({1, 2, keys, width + 3})};
  if (mask == "added") inputs.push_back(m.input({4, queries, keys}));
  if (mask == "chosen")
    inputs.push_back(m.node("Less", {m.input({queries, keys}), m.constant(m.drawn({}, 0.7, 0.8))}));
  m.node("Attention", inputs,
         {{"is_causal", int64_t{mask == "causal"}},
          {"softcap", softcap},
          {"qk_matmul_output_mode", int64_t{0}}});
  m.check("Attention");
}

TEST_CASE("LinearAttention agrees with its recurrence", "[fused]") {
  const int64_t width = GENERATE(3, 16, 37);
  Model m;
  const auto heads = [&] { return m.input(m.drawn({2, 5, 2 * width}, -0.3, 0.3)); };
  m.node(
      "LinearAttention",
      {heads(), heads(), heads(), "", m.input(m.drawn({2, 5, 2}, -1, 0)), m.input(m.drawn({2, 5, 2}, 0, 1))},
      {{"q_num_heads", int64_t{2}},
       {"kv_num_heads", int64_t{2}},
       {"update_rule", "gated_delta"},
       {"scale", 0.0}});
  m.check("LinearAttention");
}

TEST_CASE("Recurrent agrees with its unrolled steps", "[fused]") {
  const auto [cell, gates] = GENERATE(table<const char*, int64_t>({{"RNN", 1}, {"GRU", 3}, {"LSTM", 4}}));
  const auto [batch, hidden] = GENERATE(table<int64_t, int64_t>({{1, 70}, {3, 5}, {9, 32}}));
  CAPTURE(cell, batch, hidden);
  Model m;
  m.node(cell,
         {m.input({4, batch, 7}), m.weights({2, gates * hidden, 7}), m.weights({2, gates * hidden, hidden}),
          m.weights({2, 2 * gates * hidden})},
         {{"direction", "bidirectional"}});
  m.check("Recurrent");
}

TEST_CASE("Resample agrees with its gathers", "[fused]") {
  const std::string mode = GENERATE("linear", "cubic");
  const int64_t channels = GENERATE(1, 19);
  Model m;
  const std::string sizes = m.constant(Tensor::of<int64_t>(DType::Int64, {4}, {1, channels, 13, 35}));
  m.node("Resize", {m.input({1, channels, 9, 14}), "", "", sizes},
         {{"mode", mode}, {"cubic_coeff_a", -0.75}, {"extrapolation_value", 0.0}});
  m.check("Resample");
}

TEST_CASE("QuantizedMatMul agrees with dequantizing first", "[fused]") {
  const int64_t bits = GENERATE(2, 4, 8), rows = GENERATE(1, 5, 40), level = GENERATE(0, 4);
  CAPTURE(bits, rows, level);
  Model m;
  m.node(
      "MatMulNBits",
      {m.input({rows, 96}), m.constant(m.drawn({77, 3, 4 * bits}, 0, 256, DType::UInt8)), m.weights({77, 3})},
      {{"K", int64_t{96}},
       {"N", int64_t{77}},
       {"bits", bits},
       {"block_size", int64_t{32}},
       {"accuracy_level", level}},
      "com.microsoft");
  // Level 4 lets the input be rounded to 8 bits.
  m.check("QuantizedMatMul", level == 4 ? 1e-2 : 1e-5, kByteDots | kSignedByteDots);
}

TEST_CASE("QuantizedMatMul finds each of 16 levels", "[fused][levels]") {
  const int64_t format = GENERATE(0, 1), rows = GENERATE(1, 5, 40);
  CAPTURE(format, rows);
  Model m;
  m.node("MatMulBnb4",
         {m.input({rows, 96}), m.constant(m.drawn({77, 48}, 0, 256, DType::UInt8)), m.weights({77, 3})},
         {{"K", int64_t{96}},
          {"N", int64_t{77}},
          {"block_size", int64_t{32}},
          {"quant_type", format},
          {"transB", int64_t{1}}},
         "com.microsoft");
  m.check("QuantizedMatMul");
}

TEST_CASE("an integer Conv is exact, through Winograd's transform too", "[fused]") {
  const int64_t channels = GENERATE(3, 35), size = GENERATE(1, 3);
  Model m;
  m.node("ConvInteger",
         {m.input(m.drawn({1, channels, 13, 12}, 0, 256, DType::UInt8)),
          m.constant(m.drawn({37, channels, size, size}, -128, 128, DType::Int8)),
          m.constant(m.drawn({}, 100, 150, DType::UInt8))},
         {{"group", int64_t{1}}, {"pads", Shape{1, 1, 1, 1}}});
  m.check("Conv", 0, kByteDots | kSignedByteDots);
}

// Its scales are powers of two, so that every step is exact in either float.
TEST_CASE("a quantized block is requantized exactly", "[fused][bytes]") {
  const DType dtype = GENERATE(DType::UInt8, DType::Int8);
  const int64_t channels = GENERATE(3, 21), stride = GENERATE(1, 2);
  Model m;
  const Model::Attributes whole = {{"axis", int64_t{1}}, {"block_size", int64_t{0}}};
  const auto number = [&](double x, DType type) { return m.constant(m.drawn({}, x, x, type)); };
  const auto rounded = [&](const std::string& x, double zero) {
    const std::string scale = number(0x1p-5, DType::Float32);
    const std::string zero_point = number(dtype == DType::Int8 ? zero - 128 : zero, dtype);
    return m.node("DequantizeLinear",
                  {m.node("QuantizeLinear", {x, scale, zero_point}, whole), scale, zero_point}, whole);
  };
  const auto conv = [&](const std::string& x, const Shape& shape, const Model::Attributes& attributes) {
    const std::string codes = m.constant(m.drawn(shape, -60, 60, DType::Int8));
    return m.node("Conv", {x, m.node("DequantizeLinear", {codes, number(0x1p-7, DType::Float32)}, whole)},
                  attributes);
  };
  const Model::Attributes depthwise = {
      {"group", channels}, {"pads", Shape{1, 1, 1, 1}}, {"strides", Shape{stride, stride}}};
  const std::string image = rounded(m.input({1, channels, 5, 17}), 100);
  const std::string x = rounded(m.node("Relu", {conv(image, {channels, 1, 3, 3}, depthwise)}), 0);
  const std::string branch = rounded(conv(x, {channels, channels, 1, 1}, {{"group", int64_t{1}}}), 131);
  const std::string sum = rounded(m.node("Add", {branch, x}), 77);
  conv(rounded(m.node("LeakyRelu", {sum}, {{"alpha", 0.25}}), 40), {5, channels, 1, 1},
       {{"group", int64_t{1}}});
  m.check("Conv", 0, kByteDots | kSignedByteDots);
}

TEST_CASE("SeparableConv agrees with its three convolutions", "[fused]") {
  const int64_t stride = GENERATE(1, 2), channels = GENERATE(48, 70);
  Model m;
  const Model::Attributes pointwise = {{"group", int64_t{1}}};
  const std::string wide = m.node(
      "Conv", {m.input({1, 8, 30, 29}), m.weights({channels, 8, 1, 1}), m.weights({channels})}, pointwise);
  const std::string filtered =
      m.node("Conv", {m.node("Relu", {wide}), m.weights({channels, 1, 3, 3}), m.weights({channels})},
             {{"group", channels}, {"pads", Shape{1, 1, 1, 1}}, {"strides", Shape{stride, stride}}});
  m.node("Conv", {m.node("Relu", {filtered}), m.weights({11, channels, 1, 1})}, pointwise);
  m.check("SeparableConv");
}

}  // namespace
}  // namespace sardonyx::cpu
