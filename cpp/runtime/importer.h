// Brings a frame's values into the plan that is being traced, and sends its results out again.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "runtime/plan.h"

namespace sardonyx::runtime {

class Importer {
 public:
  Importer(Plan& plan, const Frame& frame, ops::Run& run) : plan_(plan), frame_(frame), run_(run) {}

  ir::Value import(Source source);
  // The elements of a view of an imported tensor, as symbols.
  std::vector<ir::Scalar> read(ir::Value view);
  // The same for a few numbers that follow, elementwise, from the sums of an imported tensor's rows: the
  // lengths that a decoder takes from its mask. They then neither end the plan nor wait for a device.
  std::optional<std::vector<ir::Scalar>> derive(ir::Value view);
  ir::Value entropy();
  void add_export(ir::Value value, int slot);
  // After the passes, which may have made some exports constant.
  void finish_exports();

 private:
  ir::Scalar new_symbol(Symbol symbol, Number value);
  std::vector<ir::Scalar> symbols_in(int import, Symbol::Kind kind, const std::vector<int64_t>& positions);
  std::vector<ir::Scalar> derived(ir::Value view);
  ir::Dim extent(int import, int axis, int64_t value, int64_t tag);
  int64_t tag_of(ir::Dim extent);

  Plan& plan_;
  const Frame& frame_;
  ops::Run& run_;
  std::map<std::pair<int64_t, int64_t>, ir::Dim> extents_;  // by tag and value
  std::unordered_map<const ir::Formula*, int64_t> tags_;
  std::map<std::tuple<int, Symbol::Kind, int64_t>, ir::Scalar> elements_;  // by import, kind and position
};

}  // namespace sardonyx::runtime
