// Turns the indices of Gather and Scatter into offsets.
#pragma once

#include "core/error.h"
#include "targets/cpu/elementwise/isa/move.h"
#include "targets/cpu/kernel.h"
#include "targets/cpu/nest.h"

namespace sardonyx::cpu {

// The arrays of the nest are the one that is walked plainly, the one that is indexed, and then the indices.
// It has this many with one index, which is usual, and this many with several.
constexpr int kOneIndexArrays = 3;
constexpr int kManyIndexArrays = 2 + kMaxRank;

class Indexing {
 public:
  // `indexed` has the axes of `plain`, and then one for each index.
  Indexing(const Argument& plain, const Argument& indexed, std::span<const Argument> indices)
      : plain_(plain), indexed_(indexed), indices_(indices) {}

  template <int kArrays>
  Nest<kArrays> nest() const {
    Nest<kArrays> nest;
    for (size_t axis = 0; axis < plain_.shape.size(); ++axis) {
      typename Nest<kArrays>::Axis next{plain_.shape[axis], {plain_.strides[axis], indexed_.strides[axis]}};
      for (size_t i = 0; i < indices_.size(); ++i) next.strides[2 + i] = indices_[i].strides[axis];
      nest.push(next);
    }
    return nest;
  }

  // Whether no index changes along an axis with these strides.
  bool is_constant(const int64_t* strides) const {
    return std::all_of(strides + 2, strides + 2 + indices_.size(),
                       [](int64_t stride) { return stride == 0; });
  }

  // The indexed array's offsets at `count` steps along an axis. InputError for an index that is out of range.
  void resolve(const int64_t* start, const int64_t* strides, int64_t count, int64_t* offsets) const;

 private:
  const Argument& plain_;
  const Argument& indexed_;
  std::span<const Argument> indices_;
};

// with_width(bytes, [&]<class T>() { ... }), where T is only good for copying.
template <class Function>
decltype(auto) with_width(int bytes, Function&& function) {
  switch (bytes) {
    case 1: return function.template operator()<uint8_t>();
    case 2: return function.template operator()<uint16_t>();
    case 4: return function.template operator()<uint32_t>();
    case 8: return function.template operator()<uint64_t>();
    default: return function.template operator()<WideElement>();
  }
}

}  // namespace sardonyx::cpu
