// The values that outlive a plan: a graph's inputs, its results, and what one plan leaves for the next.
#pragma once

#include <memory>
#include <vector>

#include "core/object.h"
#include "ir/constant.h"

namespace sardonyx::runtime {

// A constant stays a constant across plans and into subgraphs, so it is folded and packed there too.
struct ConstantView {
  std::shared_ptr<const ir::Constant> source;
  DType dtype;
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  Tensor tensor() const;
  bool operator==(const ConstantView& other) const;
};

// What is expected of each axis in later runs: kFixedAxis, kFreeAxis, or a tag that it shares with the
// axes that will be equal to it. They only steer lowering; a plan checks whatever it assumed.
using AxisTags = std::vector<int64_t>;
constexpr int64_t kFixedAxis = 0;
constexpr int64_t kFreeAxis = -1;

struct Slot {
  Object object;  // unless it is a constant
  std::shared_ptr<const ConstantView> constant;
  std::shared_ptr<const AxisTags> tags;  // null: every axis is free
  bool is_formula = false;               // shape arithmetic made it, and may go on with it

  Object contents() const { return constant ? Object(constant->tensor()) : object; }
};

// Where a plan finds one of its inputs.
struct Source {
  int step = -1;  // which of the present node's steps gave it, or -1 for Frame::slots
  int index = 0;
};

struct Frame {
  std::vector<Slot> slots;
  std::vector<std::vector<Slot>> step_results;

  const Slot& at(Source source) const {
    return (source.step < 0 ? slots : step_results.at(source.step)).at(source.index);
  }
};

}  // namespace sardonyx::runtime
