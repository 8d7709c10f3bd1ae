// What the model reader needs: the file walk, constants and the operator graph's builder.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/exchange.h"
#include "bindings/gil.h"
#include "bindings/objects.h"
#include "core/large_blocks.h"
#include "core/skeleton.h"
#include "ir/constant.h"
#include "ir/operator_graph.h"
#include "ops/vendor.h"
#include "targets/cpu/machine/machine.h"

namespace sardonyx::bindings {
namespace {

using ir::OperatorGraph;

// `source` is bytes, or a file's descriptor and size. It must outlive the result.
ByteSource byte_source(py::handle source) {
  if (py::isinstance<py::bytes>(source)) {
    const std::string_view bytes = py::reinterpret_borrow<py::bytes>(source);
    return ByteSource(std::as_bytes(std::span(bytes.data(), bytes.size())));
  }
  const auto [descriptor, size] = source.cast<std::pair<int, uint64_t>>();
  return {descriptor, size};
}

std::shared_ptr<ir::Constant> read_constant(py::handle source, int64_t code, Shape shape, uint64_t offset,
                                            uint64_t length, int threads) {
  // More threads than these gain nothing on a copy from the page cache.
  constexpr int64_t kMostReaders = 8;
  const auto for_each = [&](int64_t count, const std::function<void(int64_t)>& body) {
    const int64_t allowed = count <= 1 ? 1 : threads > 0 ? threads : cpu::available_threads();
    cpu::ThreadPool(static_cast<int>(std::min({count, allowed, kMostReaders})))
        .run(count, [&](int64_t piece, int) { body(piece); });
  };
  const ByteSource bytes = byte_source(source);
  const WithoutGil unlocked;
  return std::make_shared<ir::Constant>(
      bytes.read_tensor(dtype_from_code(code), std::move(shape), offset, length, for_each));
}

// From (kind, dtype code, shape or None).
ir::DeclaredType declared_type(py::handle fields) {
  const auto [kind, code, shape] = fields.cast<std::tuple<int, int, std::optional<Shape>>>();
  return {static_cast<ObjectKind>(kind), code ? dtype_from_code(code) : DType::Undefined, shape.has_value(),
          shape.value_or(Shape())};
}

template <class T>
std::vector<T> numbers_of(py::handle list) {
  const auto array = list.cast<py::array_t<T, py::array::c_style | py::array::forcecast>>();
  return {array.data(), array.data() + array.size()};
}

// `kind` is an AttributeProto.AttributeType.
ir::AttributeValue attribute_value(int kind, py::handle value) {
  switch (kind) {
    case 1: return value.cast<double>();
    case 2: return value.cast<int64_t>();
    case 3: return value.cast<std::string>();
    case 4: return std::shared_ptr<const ir::Constant>(value.cast<std::shared_ptr<ir::Constant>>());
    case 5: return std::shared_ptr<const OperatorGraph>(value.cast<std::shared_ptr<OperatorGraph>>());
    case 6: return numbers_of<double>(value);
    case 7: return numbers_of<int64_t>(value);
    case 8: return value.cast<std::vector<std::string>>();
    default: return declared_type(value);
  }
}

// What all the nodes of one operator version share.
struct Definition {
  ir::OperatorNode prototype;
};

Definition define(std::string domain, std::string op_type, int opset, int version,
                  const std::vector<std::tuple<std::string, int, uint64_t, uint64_t, bool>>& inputs) {
  auto signature = std::make_shared<ir::Signature>();
  for (const auto& [name, variable, tensors, sequences, other] : inputs) {
    signature->inputs.push_back({name, variable, tensors, sequences, other});
  }
  return {{.domain = std::move(domain),
           .op_type = std::move(op_type),
           .opset = opset,
           .version = version,
           .signature = std::move(signature)}};
}

// The builder has yet to number the values, so the check sees only which of them are there.
void check_declaration(const ir::OperatorNode& node, const std::vector<std::string>& inputs,
                       const std::vector<std::string>& outputs) {
  const ops::VendorOperator* vendor = ops::find_vendor_operator(node.domain, node.op_type);
  if (!vendor || !vendor->check) return;
  ir::OperatorNode declared = node;
  for (const std::string& name : inputs) declared.inputs.push_back(name.empty() ? ir::kAbsent : 0);
  for (const std::string& name : outputs) declared.outputs.push_back(name.empty() ? ir::kAbsent : 0);
  vendor->check(ops::Declaration(declared));
}

void add_node(ir::OperatorGraphBuilder& builder, const Definition& definition, std::string name,
              const std::vector<std::string>& inputs, const std::vector<std::string>& outputs,
              const py::dict& attributes, const py::object& expand, const py::object& custom) {
  ir::OperatorNode node = definition.prototype;
  node.name = std::move(name);
  for (const auto& [key, entry] : attributes) {
    const auto typed = entry.cast<py::tuple>();
    node.attributes.emplace(key.cast<std::string>(),
                            ir::Attribute{attribute_value(typed[0].cast<int>(), typed[1])});
  }
  if (!expand.is_none()) {
    node.expand = [function = share(expand)](const std::vector<ir::DeclaredType>& types) {
      const WithGil locked;
      py::list arguments;
      for (const ir::DeclaredType& type : types) {
        arguments.append(
            py::make_tuple(static_cast<int>(type.kind), static_cast<int>(type.dtype), type.shape.size()));
      }
      return (*function)(py::tuple(arguments)).cast<std::shared_ptr<OperatorGraph>>();
    };
  }
  if (!custom.is_none()) {
    node.custom = [function = share(custom)](std::span<const Object> objects) {
      const WithGil locked;
      py::list arguments;
      for (const Object& object : objects) arguments.append(to_python(object, /*as_tensors=*/false));
      std::vector<Object> results;
      // On the host, since Python could free a device's tensor while the run's queued work still reads it.
      for (const py::handle result : (*function)(*arguments)) {
        const Tensor tensor = to_tensor(result);
        results.emplace_back(tensor.device().is_host() ? tensor : dense_on_host(tensor));
      }
      return results;
    };
  }
  if (!node.custom && !node.expand) check_declaration(node, inputs, outputs);
  builder.add_node(std::move(node), inputs, outputs);
}

// By (domain, op_type): each attribute's name, kind, default or None, and whether it is required.
py::dict vendor_operators() {
  py::dict operators;
  for (const auto& [domain, op_type] : ops::registered_operators()) {
    const ops::VendorOperator* vendor = ops::find_vendor_operator(domain, op_type);
    if (!vendor) continue;
    py::list attributes;
    for (const ops::AttributeSchema& each : vendor->attributes)
      attributes.append(
          py::make_tuple(each.name, static_cast<int>(each.kind), each.fallback, each.is_required));
    operators[py::make_tuple(domain, op_type)] = attributes;
  }
  return operators;
}

py::list unread_attributes(const OperatorGraph& graph) {
  py::list unread;
  for (const ir::OperatorNode& node : graph.nodes) {
    for (const auto& [name, attribute] : node.attributes) {
      if (!attribute.was_read) unread.append(py::make_tuple(node.op_type, name));
    }
  }
  return unread;
}

void bind_graph(py::module_& module) {
  module.def("model_skeleton",
             [](py::handle source) { return py::bytes(model_skeleton(byte_source(source))); });
  module.def("read_constant", read_constant);
  module.def("release_spare_memory", LargeBlock::release_spares);
  module.def("registered_operators", ops::registered_operators);
  module.def("vendor_operators", vendor_operators);

  py::class_<ir::Constant, std::shared_ptr<ir::Constant>>(module, "Constant")
      .def(py::init(
          [](py::handle tensor) { return std::make_shared<ir::Constant>(dense_on_host(to_tensor(tensor))); }))
      .def("tensor", [](const ir::Constant& constant) { return to_python_tensor(constant.tensor()); });

  py::class_<Definition>(module, "Definition").def(py::init(&define));

  py::class_<OperatorGraph, std::shared_ptr<OperatorGraph>>(module, "Graph")
      .def_readonly("names", &OperatorGraph::names)
      .def("unread_attributes", unread_attributes);

  using Builder = ir::OperatorGraphBuilder;
  py::class_<Builder>(module, "GraphBuilder")
      .def(py::init())
      .def("add_input", &Builder::add_input)
      .def("add_initializer",
           [](Builder& builder, const std::string& name, std::shared_ptr<ir::Constant> constant) {
             builder.add_initializer(name, std::move(constant));
           })
      .def("add_node", add_node)
      .def("add_output", [](Builder& builder, const std::string& name,
                            py::handle type) { builder.add_output(name, declared_type(type)); })
      .def("finish", [](Builder& builder, bool is_subgraph) {
        return std::const_pointer_cast<OperatorGraph>(builder.finish(is_subgraph));
      });
}

const Part kGraphPart(20, bind_graph);

}  // namespace
}  // namespace sardonyx::bindings
