// Turns the indices of a Gather or a Scatter into an offset, and reports those that are out of range.
#pragma once

#include "targets/cuda/kernels/walk.cuh"

namespace sardonyx::cuda::kernels {

// The indices are the first Count tensors of a walk. Bit i of WideMask says that the ith is int64.
template <int Count, unsigned long long WideMask>
struct Lookup {
  struct Axis {
    Word extent, stride;
  };
  Axis axes[Count + 1];  // the last is spare: an array cannot be empty
  IndexFault* fault;
  Word site;

  // Moves the tensor that follows the indices to the element that they name, if there is one.
  template <class Cursor>
  bool apply(Cursor& cursor) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Word index = WideMask >> i & 1 ? global(cursor.template address<Word>(i))
                                           : global(cursor.template address<int>(i));
      const Word extent = axes[i].extent;
      if (index < -extent || index >= extent) {
        if (atomicCAS(&writable_global(&fault->site), 0, site) == 0) {
          writable_global(&fault->index) = index;
          writable_global(&fault->extent) = extent;
        }
        return false;
      }
      cursor.offsets[Count] += (index < 0 ? index + extent : index) * axes[i].stride;
    }
    return true;
  }
};

}  // namespace sardonyx::cuda::kernels
