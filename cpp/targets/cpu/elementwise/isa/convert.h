// Loops that convert dense runs of elements. They give the same bits as core/formats.h.
#pragma once

#include <cstdint>

#include "core/codes.h"

namespace sardonyx::cpu {

// `to` may be `from` when its elements are no wider. Nothing past `count` elements is touched.
using ConvertLoop = void (*)(const void* from, void* to, int64_t count, CastMode mode);

// A Cast is widen[from], bridge(from, to), narrow[to], less the steps that are null. Arrays are indexed by
// the code of a DType.
struct ConvertLoops {
  ConvertLoop widen[kDTypeCount];   // stored to compute type; null where they are the same
  ConvertLoop narrow[kDTypeCount];  // compute to stored type; null where they are the same
  // From compute_type(from) to compute_type(to). Its result is fit only for narrow[to], where there is one:
  // on the way to a narrow float it rounds to odd, so that the two steps round once.
  ConvertLoop (*bridge)(DType from, DType to);
  // All three steps in one, or null: for the bytes that a product reads as int16.
  ConvertLoop (*shortcut)(DType from, DType to);
};

}  // namespace sardonyx::cpu
