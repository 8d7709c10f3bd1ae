// Numbers to and from the elements of tensors, and from one dtype to another.
#include <cstring>

#include "core/dispatch.h"
#include "core/formats.h"
#include "core/number.h"

namespace sardonyx {
namespace {

template <DType D>
Number to_number(typename Format<D>::Stored element) {
  const auto value = widen_element<D>(element);
  if constexpr (Format<D>::kIsFloat) {
    return {D, std::bit_cast<int64_t>(static_cast<double>(value))};
  } else {
    return {D, static_cast<int64_t>(value)};
  }
}

template <DType D>
typename Format<D>::Stored to_element(Number number, CastMode mode) {
  if (is_float(number.dtype)) return convert_element<DType::Float64, D>(number.real(), mode);
  if (number.dtype == DType::UInt64) return convert_element<DType::UInt64, D>(number.bits, mode);
  return convert_element<DType::Int64, D>(number.bits, mode);
}

}  // namespace

Number load_number(DType dtype, const void* element) {
  return dispatch_real(dtype, [&]<DType D>() {
    typename Format<D>::Stored stored;
    std::memcpy(&stored, element, sizeof stored);
    return to_number<D>(stored);
  });
}

void store_number(Number number, void* element) {
  dispatch_real(number.dtype, [&]<DType D>() {
    // Saturating would change float8_e5m2's infinities.
    const auto stored = to_element<D>(number, {.saturate = D != DType::Float8E5M2});
    std::memcpy(element, &stored, sizeof stored);
  });
}

Number convert(Number number, DType dtype, CastMode mode) {
  return dispatch_real(dtype, [&]<DType D>() { return to_number<D>(to_element<D>(number, mode)); });
}

}  // namespace sardonyx
