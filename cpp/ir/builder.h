// The state behind the functions of ir/build.h: which graph this thread is adding to, and for whom.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ir/graph.h"

namespace sardonyx::ir {

// Of the two factors of a product of bytes.
struct ByteTypes {
  DType a, b;
  bool takes_float8 = false;  // whether it multiplies 8-bit floats as they are, too
};

// While one lives, it is its thread's current builder.
class Builder {
 public:
  // The contents of each storage that a node writes. It reads only constants.
  using Evaluator = std::function<std::vector<Tensor>(const Node&)>;

  struct Options {
    // Whether results keep the memory order of their operands, so that channels-last data stays so.
    bool follow_layout = true;
    // Whether the target has a kernel for a primitive that it may decline. Unset: it has none.
    std::function<bool(const Primitive&, const Values& inputs)> accepts;
    Evaluator evaluator;                       // may be unset
    std::optional<ByteTypes> preferred_bytes;  // those that the target multiplies quickest
  };

  Builder(Graph& graph, Options options);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  static Builder& current();
  Graph& graph() const { return graph_; }
  bool follows_layout() const { return options_.follow_layout; }
  const Evaluator& evaluator() const { return options_.evaluator; }
  std::optional<ByteTypes> preferred_bytes() const { return options_.preferred_bytes; }
  bool accepts(const Primitive& primitive, const Values& inputs) const;

  std::vector<std::string> origins;  // given to each new node

  // A fresh storage for a node to write.
  Value result(DType dtype, Dims shape);
  // Appends a node, and returns its first output.
  Value emit(Node node);
  // Appends a node with one dense output.
  Value emit(std::shared_ptr<const Primitive> primitive, Values inputs, DType dtype, Dims shape,
             Dims sizes = {});

 private:
  Graph& graph_;
  Options options_;
  Builder* outer_;
};

}  // namespace sardonyx::ir
