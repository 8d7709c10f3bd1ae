// A nest of loops that walks several strided arrays together.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/tensor.h"

namespace sardonyx::cpu {

// It allocates nothing, and only the axes in use are ever touched. Strides are in the caller's own units.
template <int kArrays>
struct Nest {
  struct Axis {
    int64_t extent = 1;
    int64_t strides[kArrays] = {};
  };

  int rank = 0;
  union {
    Axis axes[kMaxRank];
  };

  Nest() {}  // NOLINT(modernize-use-equals-default): leaves the axes uninitialised
  Nest(const Nest& other) : rank(other.rank) { std::copy_n(other.axes, rank, axes); }
  Nest& operator=(const Nest&) = default;

  // Adds an innermost axis. It is dropped if its extent is 1, and merged with the last if all strides allow.
  void push(const Axis& axis) {
    if (axis.extent == 1) return;
    bool merges = rank > 0;
    for (int i = 0; merges && i < kArrays; ++i) {
      merges = axes[rank - 1].strides[i] == axis.strides[i] * axis.extent;
    }
    const int64_t outer = merges ? axes[--rank].extent : 1;
    axes[rank] = axis;
    axes[rank++].extent *= outer;
  }

  // Adds the axes axis_at(0) and on, in the order in which they lie in the memory of array 0.
  template <class AxisAt>
  void push_in_memory_order(int count, const AxisAt& axis_at) {
    Axis order[kMaxRank];
    for (int i = 0; i < count; ++i) {
      order[i] = axis_at(i);
      for (int j = i; j > 0 && std::abs(order[j - 1].strides[0]) < std::abs(order[j].strides[0]); --j)
        std::swap(order[j - 1], order[j]);
    }
    for (int i = 0; i < count; ++i) push(order[i]);
  }

  // Takes an axis out. A position that the nest does not have gives an axis of extent 1.
  Axis take(int position) {
    if (position < 0 || position >= rank) return {};
    const Axis axis = axes[position];
    for (--rank; position < rank; ++position) axes[position] = axes[position + 1];
    return axis;
  }
  Axis take_last() { return take(rank - 1); }

  int64_t size() const {
    int64_t count = 1;
    for (int i = 0; i < rank; ++i) count *= axes[i].extent;
    return count;
  }

  // The axis along which an array is dense, or -1.
  int unit_axis(int array) const {
    for (int i = rank - 1; i >= 0; --i) {
      if (axes[i].strides[array] == 1) return i;
    }
    return -1;
  }
  int longest_axis() const {
    int longest = rank - 1;
    for (int i = rank - 2; i >= 0; --i) {
      if (axes[i].extent > axes[longest].extent) longest = i;
    }
    return longest;
  }

  // A position in a nest that is not empty, and each array's offset there.
  class Cursor {
   public:
    Cursor(const Nest& nest, int64_t position) : nest_(nest) {
      for (int i = nest.rank - 1; i >= 0; --i) {
        const Axis& axis = nest.axes[i];
        const int64_t carry = position < axis.extent ? 0 : position / axis.extent;
        index_[i] = position - carry * axis.extent;
        position = carry;
        move(axis, index_[i]);
      }
    }

    int64_t operator[](int array) const { return offsets_[array]; }
    const int64_t* offsets() const { return offsets_; }

    void advance() {
      for (int i = nest_.rank - 1; i >= 0; --i) {
        const Axis& axis = nest_.axes[i];
        if (++index_[i] < axis.extent) return move(axis, 1);
        index_[i] = 0;
        move(axis, 1 - axis.extent);
      }
    }

   private:
    void move(const Axis& axis, int64_t steps) {
      for (int i = 0; i < kArrays; ++i) offsets_[i] += steps * axis.strides[i];
    }

    const Nest& nest_;
    int64_t offsets_[kArrays] = {};
    int64_t index_[kMaxRank];
  };
};

// The axes [first, last) of one array.
inline Nest<1> nest_of(const Shape& shape, const Shape& strides, size_t first, size_t last) {
  Nest<1> nest;
  for (size_t i = first; i < last; ++i) nest.push({shape[i], {strides[i]}});
  return nest;
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t count, int64_t multiple) { return divide_up(count, multiple) * multiple; }
constexpr int64_t round_down(int64_t count, int64_t multiple) { return count / multiple * multiple; }

}  // namespace sardonyx::cpu
