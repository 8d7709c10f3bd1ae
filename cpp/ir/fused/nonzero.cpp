#include "ir/fused/nonzero.h"

#include "ir/builder.h"
#include "ir/layout.h"

namespace sardonyx::ir {
namespace {

Value nonzero_flags(Value x) { return reshape(cast(cast(x, DType::Bool), DType::Int64), {x.size()}); }

}  // namespace

Value count_nonzero(Value x) {
  require(is_real(x.dtype()), "expected real numbers, got ", x);
  Builder& builder = Builder::current();
  auto primitive = std::make_shared<CountNonZero>();
  if (builder.accepts(*primitive, {x})) return builder.emit(std::move(primitive), {x}, DType::Int64, {});
  return reduce(Reduction::Sum, nonzero_flags(x), {0});
}

Value nonzero(Value x, Dim count, DType dtype) {
  require(is_real(x.dtype()) && x.rank() > 0, "expected real numbers with at least one axis, got ", x);
  Builder& builder = Builder::current();
  auto primitive = std::make_shared<NonZero>();
  if (builder.accepts(*primitive, {x}))
    return builder.emit(std::move(primitive), {x}, dtype, {count, x.rank()});

  // Each nonzero element sends its position to its rank among them; zeros go to a spare last row.
  const Value flags = nonzero_flags(x);
  const Value rows =
      where(cast(flags, DType::Bool), prefix(Reduction::Sum, flags, 0, /*exclusive=*/true), count);
  const Value scattered = scatter(
      full({count + 1}, 0, DType::Int64), [](Value whole) { return whole; }, {rows}, arange(x.size()));
  const Value positions = unsqueeze(slice(scattered, 0, 0, count), 1);
  return cast(modulo(positions / from_dims(row_major_strides(x.shape())), from_dims(x.shape())), dtype);
}

}  // namespace sardonyx::ir
