// Exact products of uint8 rows with constant int8 weights, four steps of depth at a time.
//
// x86 adds neighbouring byte products in 16 bits, and saturates. That cannot happen where two neighbouring
// weights sum to at most 128 in size. So the few pairs that sum to more are cut down to that, and what was
// cut off is multiplied apart.
#pragma once

#include "targets/cpu/matmul/panels.h"

namespace sardonyx::cpu {

// Whether the factors have these types, and so few pairs are cut that it pays. `b` must have a static_view.
bool suits_byte_quads(ir::Value a, ir::Value b, int batch_axes, Isa isa);

// Cuts the pairs of freshly packed panels, and lists their excesses.
void cut_pairs(Panels& panels, ThreadPool& pool);

// Adds what was cut off the panels from `first` on to the finished `product`, which has the sides of a whole
// patch.
void add_excesses(const Panels& panels, int64_t first, const Product& product);

}  // namespace sardonyx::cpu
