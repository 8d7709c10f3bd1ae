// The rule for what follows a model's precision, which `convert` writes into a file.
#include "runtime/precision.h"

#include "bindings/bindings.h"
#include "ir/build.h"

namespace sardonyx::bindings {
namespace {

const Part kPrecisionPart(60, [](py::module_& module) {
  module.attr("MAX_KNOWN_ELEMENTS") = ir::kMaxKnownElements;
  module.def("working_type", [](int dtype, int precision) {
    return static_cast<int>(runtime::working_type(static_cast<DType>(dtype), static_cast<DType>(precision)));
  });
  module.def("is_exact_input", [](std::string_view domain, std::string_view op_type, size_t index) {
    const ops::Operator* found = ops::find_operator(domain, op_type);
    return found && runtime::is_exact_input(found->exact_inputs, index);
  });
});

}  // namespace
}  // namespace sardonyx::bindings
