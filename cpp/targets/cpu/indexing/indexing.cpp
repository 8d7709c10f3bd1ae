// Checks indices, and scales them by their axes' strides.
#include "targets/cpu/indexing/indexing.h"

namespace sardonyx::cpu {
namespace {

[[noreturn]] void refuse(int64_t index, int64_t extent) {
  if (extent == 0) fail(ErrorKind::Input, "an axis of size 0 has no valid index, got ", index);
  fail(ErrorKind::Input, "an index into an axis of size ", extent, " must be from ", -extent, " to ",
       extent - 1, ", got ", index);
}

template <class Index, bool kFirst>
void add_index(const std::byte* data, int64_t step, int64_t extent, int64_t stride, int64_t base,
               int64_t base_step, int64_t count, int64_t* offsets) {
  const auto* index = reinterpret_cast<const Index*>(data);
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i, index += step, base += base_step) {
    const int64_t position = *index + (extent & (int64_t{*index} >> 63));
    if (static_cast<uint64_t>(position) >= static_cast<uint64_t>(extent)) [[unlikely]] {
      refuse(*index, extent);
    }
    offsets[i] = (kFirst ? base : offsets[i]) + position * stride;
  }
}

}  // namespace

void Indexing::resolve(const int64_t* start, const int64_t* strides, int64_t count, int64_t* offsets) const {
  for (int64_t i = 0; indices_.empty() && i < count; ++i) offsets[i] = start[1] + i * strides[1];
  for (size_t k = 0; k < indices_.size(); ++k) {
    const size_t axis = plain_.shape.size() + k;
    const bool wide = indices_[k].dtype == DType::Int64;
    const auto loop = wide ? (k == 0 ? add_index<int64_t, true> : add_index<int64_t, false>)
                           : (k == 0 ? add_index<int32_t, true> : add_index<int32_t, false>);
    loop(indices_[k].data + start[2 + k] * (wide ? 8 : 4), strides[2 + k], indexed_.shape[axis],
         indexed_.strides[axis], start[1], strides[1], count, offsets);
  }
}

}  // namespace sardonyx::cpu
