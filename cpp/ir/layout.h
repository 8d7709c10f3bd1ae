// Reasoning about strides, for the builder and the passes.
//
// Layout is chosen while the graph is built. Conv and Pool write channels last and hand back a transposed
// view; every later node writes its result in the memory order of its operands, so nothing is transposed
// until something needs another order.
#pragma once

#include "ir/build.h"

namespace sardonyx::ir {

Dims row_major_strides(const Dims& shape);
// Another view of x's storage. The caller vouches for the bounds.
Value strided(Value x, Dims shape, Dims strides, Dim offset);

bool is_static(Value x);               // in shape, strides and offset
bool is_whole(Value x);                // the dense view of all of its storage, in any shape
bool is_broadcast(Value x, int axis);  // provably the same element all along it
Value unbroadcast(Value x);            // with extent 1 along each such axis
Value copy(Value x);                   // into a fresh dense storage
Value in_memory(Value x);              // anything but a view of the index storage

// A view of complex numbers with a last axis for the real and the imaginary part.
Value components(Value x);

// The axes from outermost to innermost in memory, going by the first value that is nowhere broadcast. The
// order changes how sums round, so it follows from the strides' formulas and not from the present sizes.
Axes memory_order(const Values& values);
Axes inverse(const Axes& permutation);

// What `view` would be if its storage held `contents`, which has the storage's shape and any strides.
// Absent if that cannot be said in strides.
Value view_through(Value view, Value contents);

// The offset of each element in row-major order. Pins the view.
std::vector<int64_t> element_offsets(Value x);

}  // namespace sardonyx::ir
