#include "ops/nn/interpolation.h"

namespace sardonyx::ops {

Value Filter::weight(Value distance) const {
  const Value d = minimum(abs(distance), radius());
  if (mode == Interpolation::Linear) return 1.0 - d;
  // Keys' cubic convolution, factored so that it is exactly 0 at distances 1 and 2.
  const double a = cubic_coefficient;
  return (d - 1) * where(less(d, 1), (d * (a + 2) - 1) * d - 1, square(d - 2) * a);
}

Value neighbours(Value coordinates, Dim reach) {
  return unsqueeze(floor(coordinates), -1) + cast(arange(reach * 2) - (reach - 1), coordinates.dtype());
}

Taps taps_around(Value coordinates, const Filter& filter) {
  const Value positions = neighbours(coordinates, filter.radius());
  return {positions, filter.weight(positions - unsqueeze(coordinates, -1))};
}

Value arranged_for_reads(Value x, double places) {
  if (places * static_cast<double>(x.dim(1).hint()) < static_cast<double>(x.size().hint())) return x;
  return move_axis(contiguous(move_axis(x, 1, -1)), -1, 1);
}

Value interpolable(Value x) {
  require(x.dtype() != DType::String, "strings cannot be interpolated, so the mode must be nearest");
  if (is_float(x.dtype())) return widen(x);
  return cast(x, size_of(x.dtype()) == 1 ? DType::Float32 : DType::Float64);
}

}  // namespace sardonyx::ops
