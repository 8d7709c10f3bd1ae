// ONNX's Cast, written slowly from the definitions of the formats. It shares nothing with core/formats.h.
#pragma once

#include <cstdint>
#include <vector>

#include "core/dtype.h"

namespace sardonyx::definition {

// Holds every value of every real dtype exactly, on x86-64 and on aarch64 Linux.
using Exact = long double;

const std::vector<DType>& real_dtypes();
// The settings of Cast's attributes that differ for a result of this dtype.
std::vector<CastMode> modes_of(DType dtype);

// A code is an element's bytes as an unsigned integer.
Exact value_of(DType dtype, uint64_t code);
// The value that Cast gives. It matters whether `value` came from a float or from an integer.
Exact cast(Exact value, bool from_float, DType to, CastMode mode);
// Equal, with the same sign of zero, or both NaN.
bool same(Exact a, Exact b);

// Every code of a dtype of 16 bits or fewer. For a wider one, its values on and next to each point where
// a cast to `to` changes its result, and its extremes.
std::vector<uint64_t> telling_codes(DType from, DType to);

}  // namespace sardonyx::definition
