// A plan: a stretch of an operator graph, lowered and compiled, and valid wherever its guards hold.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "ops/node.h"
#include "passes/memory_plan.h"
#include "runtime/frame.h"
#include "runtime/target.h"

namespace sardonyx::runtime {

struct Binding;

// A plan starts at a node, after some of that node's steps.
struct Position {
  int node = 0;
  int steps_done = 0;
};

// An input, and what the plan assumes of it.
struct Import {
  Source source;
  ObjectKind kind;
  DType dtype;
  ir::Dims shape;  // each is static or a symbol
  std::shared_ptr<const ConstantView> constant;
  // The slot's own, where it decides what is computed on the host, and so the roundings and a node's steps.
  std::optional<bool> is_formula;
};

// Where a run finds the value of a symbol.
struct Symbol {
  enum class Kind : uint8_t { Extent, Element, RowSum, Entropy };
  Kind kind;
  int import = -1;
  int64_t position = 0;  // the axis, or in row-major order the element or the row of the last axis

  // Of an Element or a RowSum, in a dense tensor on the host. Past its end it is 0, and a guard fails.
  Number value_in(const Tensor& tensor) const;
};

// How the plan hands on the one of Graph::outputs with the same index.
struct Export {
  int slot = -1;  // -1 for the input of a step
  std::shared_ptr<const ConstantView> constant;
  std::shared_ptr<const AxisTags> tags;
  int extends = -1;  // the import that it appends to in place (see appending.h), along `grown_axis`
  int grown_axis = 0;
};

// The memory of a storage that the plan uses.
struct Place {
  enum class Kind : uint8_t { Import, Constant, Formula, Arena, Heap };
  Kind kind;
  const ir::Storage* storage;
  bool is_used_by_kernel = false;
  int appending_export = -1;  // for Heap
  int block = -1;             // for Arena
  Tensor constant;            // on the target
};

struct Plan {
  Plan();
  ~Plan();

  // Set by the tracer.
  Position start;
  int end = 0;  // the first node that it does not finish
  ir::Graph graph;
  std::vector<Import> imports;
  std::vector<Symbol> symbols;
  std::vector<Export> exports;
  std::vector<int> dead_slots;  // that no later plan reads
  int slot_count = 0;
  // If set, node `end` needs this step next. Its inputs are the exports, followed by the node's captures.
  ops::Step step;
  std::string step_label;
  // Set if it matters to the plan: whether it is for runs that leave their results on the target.
  std::optional<bool> appends_in_place;

  // Set by compile().
  std::vector<std::unique_ptr<Kernel>> kernels;  // by node; null for a Host primitive
  std::vector<Place> places;
  std::vector<int> place_of;  // by storage
  std::vector<passes::Block> blocks;

  void compile(Target& target, Stream& stream);

  // A binding that no other run is using: that of this stream, else of one that is gone, else a new one.
  std::unique_ptr<Binding> take_binding(const std::shared_ptr<Stream>& stream) const;
  void return_binding(std::unique_ptr<Binding> binding) const;

 private:
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Binding>> idle_bindings_;
};

}  // namespace sardonyx::runtime
