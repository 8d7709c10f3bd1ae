// Changes of dtype.
#include <cmath>

#include "ops/node.h"
#include "ops/strings.h"

namespace sardonyx::ops {
namespace {

// Cast-1 names the type as TensorProto does.
DType dtype_named_by(Node& node) {
  return dtype_from_code(1 + node.choice("to", {"FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64",
                                                "STRING", "BOOL", "FLOAT16", "DOUBLE", "UINT32", "UINT64"}));
}

Value converted(Node& node, DType to) {
  Value x = node.input(0);
  const CastMode mode{node.flag("saturate", true),
                      static_cast<RoundMode>(node.choice("round_mode", {"up", "down", "nearest"}))};
  if (x.dtype() == to) return x;
  if (x.dtype() == DType::String || to == DType::String) return cast_strings(x, to, mode);
  // Before opset 24 a saturating cast to a type without negative zero turns infinities into NaN.
  const bool has_unsigned_zero = to == DType::Float8E4M3FNUZ || to == DType::Float8E5M2FNUZ;
  if (has_unsigned_zero && mode.saturate && node.version() < 24 && is_float(x.dtype())) {
    x = where(equal(abs(widen(x)), INFINITY), NAN, widen(x));
  }
  return cast(x, to, mode);
}

Results cast_to(Node& node) {
  const DType to = node.version() == 1 ? dtype_named_by(node) : node.dtype("to");
  // Shape arithmetic keeps the model's own types.
  return converted(node, known_elements(node.input(0)) ? to : node.working_type(to));
}

Results bit_cast(Node& node) {
  const Value x = node.input(0);
  const DType to = node.dtype("to");
  require(info(to).bits == info(x.dtype()).bits, "the types must have one width, got ", x.dtype(), " and ",
          to);
  // Kernels rely on a bool being 0 or 1.
  return to == DType::Bool ? cast(bitcast(x, DType::UInt8), to) : bitcast(x, to);
}

const Family kCastsFamily("",
                          {
                              {"BitCast", bit_cast, kAllInputs},
                              {"Cast", cast_to},
                              {"CastLike",
                               [](Node& node) -> Results { return converted(node, node.input(1).dtype()); }},
                          });

}  // namespace
}  // namespace sardonyx::ops
