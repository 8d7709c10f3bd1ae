// Makes a tensor of whatever a user hands in.
#include <cmath>

#include "bindings/exchange.h"
#include "core/error.h"
#include "core/number.h"

namespace sardonyx::bindings {
namespace {

// An integer must keep its value. A float may be rounded, but must not leave its dtype's range.
bool fits(Number given, Number converted) {
  const double before = given.real();
  const double after = converted.real();
  if (!is_float(converted.dtype)) {
    // Floats past 2^63 are clamped to integers that round back to them.
    const double limit = converted.dtype == DType::UInt64 ? 0x1p64 : 0x1p63;
    return before == after && (!is_float(given.dtype) || before < limit);
  }
  if (!std::isfinite(before)) return std::isnan(before) ? std::isnan(after) : before == after;
  const DTypeInfo& format = info(converted.dtype);
  const bool saturated = format.bits < 8 && std::abs(before) > format.largest;
  return std::isfinite(after) && !saturated && !(before < 0 && after > 0);
}

Tensor fitted(const Tensor& values, DType dtype) {
  if (values.dtype == dtype || dtype == DType::Undefined) return values;
  Tensor tensor = Tensor::empty(dtype, values.shape);
  const int64_t count = values.size();
  if (count > 0 && !(is_real(values.dtype) && is_real(dtype))) {
    fail(ErrorKind::Input, "expected values of dtype ", dtype, ", got ", values.dtype);
  }
  const Tensor dense = dense_on_host(values);
  for (int64_t i = 0; i < count; ++i) {
    const Number given = load_number(dense.dtype, dense.data + i * size_of(dense.dtype));
    const Number converted = convert(given, dtype, {.saturate = false, .round = RoundMode::Nearest});
    if (!fits(given, converted)) {
      const bool is_int64 = !is_float(given.dtype) && given.dtype != DType::UInt64;
      fail(ErrorKind::Input, "the value ", is_int64 ? to_text(given.bits) : to_text(given.real()),
           " does not fit ", dtype);
    }
    store_number(converted, tensor.data + i * size_of(dtype));
  }
  return tensor;
}

// Errors come back as the engine's own, so that the caller can add the input's name.
py::tuple unwrap(py::handle data, DType hint) {
  try {
    const py::object dtype = hint == DType::Undefined ? py::none() : to_python_dtype(hint);
    return py::module_::import("sardonyx._foreign").attr("unwrap")(data, dtype);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    fail(ErrorKind::Input, std::string(py::str(error.value())));
  }
}

}  // namespace

Tensor to_tensor(py::handle data, DType hint) {
  if (is_numpy_array(data)) return from_numpy(data);
  if (py::isinstance<Tensor>(data)) return data.cast<const Tensor&>();
  const py::tuple unwrapped = unwrap(data, hint);
  const py::object source = unwrapped[0];
  if (!is_numpy_array(source)) return from_dlpack(source);
  return fitted(from_numpy(source), unwrapped[1].cast<bool>() ? hint : DType::Undefined);
}

}  // namespace sardonyx::bindings
