#include "ops/elements.h"

#include "ir/builder.h"

namespace sardonyx::ops {

using namespace ir;

Value zeros(const Dims& shape, DType dtype) {
  if (is_real(dtype) && dtype != DType::Float8E8M0) return full(shape, 0, dtype);
  return broadcast_to(constant(Tensor::of(dtype, {}, std::vector<std::byte>(size_of(dtype)))), shape);
}

Value truth(Value x) {
  if (is_real(x.dtype())) return x;
  if (x.dtype() == DType::String) return ~equal(x, zeros({}, DType::String));
  const Value parts = cast(components(x), DType::Bool);
  return select(parts, -1, 0) | select(parts, -1, 1);
}

Value choose(Value condition, Value a, Value b) {
  if (!is_complex(a.dtype())) return where(condition, a, b);
  const Dims shape = broadcast_shapes(condition.shape(), broadcast_shapes(a.shape(), b.shape()));
  return gather(stack({broadcast_to(b, shape), broadcast_to(a, shape)}, -1), {cast(condition, DType::Int32)});
}

Value components(Value x) {
  const DType part = x.dtype() == DType::Complex64 ? DType::Float32 : DType::Float64;
  View view{&x.storage(), part, x.shape(), x.strides(), x.offset() * 2};
  for (Dim& stride : view.strides) stride = stride * 2;
  view.shape.emplace_back(2);
  view.strides.emplace_back(1);
  return Builder::current().graph().add_view(std::move(view));
}

Value only_element(Value x, std::string_view name) {
  require(x.size() == 1, name, " must have one element, got ", x);
  return reshape(x, {});
}

}  // namespace sardonyx::ops
