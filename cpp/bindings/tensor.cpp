// The class sx.Tensor. The methods that are not on a run's path are added by sardonyx/_tensor.py.
#include "bindings/exchange.h"
#include "bindings/gil.h"
#include "core/error.h"
#include "core/packing.h"
#include "targets/cpu/elementwise/conversion.h"

namespace sardonyx::bindings {
namespace {

py::object dtype_class() { return py::module_::import("sardonyx._dtypes").attr("DType"); }

Tensor moved_to(const Tensor& tensor, const std::string& target) {
  const Device device = device_of(target);
  return device == tensor.device() ? tensor : dense_copy(tensor, device);
}

Tensor construct(py::handle data, py::handle dtype, py::handle target) {
  const DType wanted = dtype.is_none() ? DType::Undefined : to_dtype(dtype);
  Tensor tensor = to_tensor(data, wanted);
  if (!dtype.is_none() && tensor.dtype != wanted) {
    tensor = to_python_tensor(std::move(tensor)).attr("astype")(dtype).cast<Tensor>();
  }
  return target.is_none() ? tensor : moved_to(tensor, py::str(target));
}

Tensor convert_on_host(const Tensor& tensor, int onnx_code, bool saturate, int round_mode) {
  const WithoutGil unlocked;
  return cpu::convert_tensor(tensor, dtype_from_code(onnx_code),
                             {saturate, static_cast<RoundMode>(round_mode)});
}

py::tuple shape_of(const Tensor& tensor) {
  py::tuple shape(tensor.rank());
  for (int axis = 0; axis < tensor.rank(); ++axis) shape[axis] = tensor.shape[axis];
  return shape;
}

py::object numpy_of(Tensor& tensor) {
  return to_numpy(tensor.device().is_host() ? set_apart(tensor) : tensor);
}

Tensor bits_of(Tensor& tensor) {
  Tensor bits = set_apart(tensor);
  switch (tensor.dtype == DType::String ? 0 : size_of(tensor.dtype)) {
    case 0: fail(ErrorKind::Input, "a tensor of strings has no bits");
    case 1: bits.dtype = DType::UInt8; break;
    case 2: bits.dtype = DType::UInt16; break;
    case 4: bits.dtype = DType::UInt32; break;
    default: bits.dtype = DType::UInt64;
  }
  if (tensor.dtype == DType::Complex128) {
    for (int64_t& stride : bits.strides) stride *= 2;
    bits.shape.push_back(2);
    bits.strides.push_back(1);
    bits.size();  // refuses one axis too many
  }
  return bits;
}

py::bytes to_bytes(const Tensor& tensor) {
  if (tensor.dtype == DType::String) {
    fail(ErrorKind::Input, "a tensor of strings has no raw bytes. Use .to_proto() or .numpy().");
  }
  const Tensor dense = dense_on_host(tensor);
  const size_t size = raw_data_size(dense.dtype, dense.shape);
  auto bytes = py::reinterpret_steal<py::bytes>(PyBytes_FromStringAndSize(nullptr, size));
  if (!bytes) throw py::error_already_set();
  to_raw_data(dense, {reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr())), size});
  return bytes;
}

Shape to_shape(const py::list& dims) {
  Shape shape;
  shape.reserve(dims.size());
  for (const py::handle extent : dims) shape.push_back(extent.cast<int64_t>());
  return shape;
}

Tensor tensor_from_raw_data(int64_t onnx_code, const py::list& dims, const py::bytes& raw_data) {
  const std::string_view bytes = raw_data;
  return from_raw_data(dtype_from_code(onnx_code), to_shape(dims), std::as_bytes(std::span(bytes)));
}

// NumPy's view of the tensor serves the request, and keeps the memory alive.
int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  try {
    auto& tensor = py::handle(self).cast<Tensor&>();
    const DType dtype = tensor.dtype;
    const bool narrow_float = is_float(dtype) && size_of(dtype) < 4 && dtype != DType::Float16;
    if (narrow_float || info(dtype).bits < 8) {
      throw py::buffer_error(
          cat("the buffer protocol has no format for ", dtype, ". Use .bits() or .numpy()."));
    }
    if (!tensor.device().is_host()) {
      throw py::buffer_error(cat("the tensor is on ", tensor.device(), ". Use .to(\"cpu\")."));
    }
    return PyObject_GetBuffer(numpy_of(tensor).ptr(), view, flags);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
    return -1;
  }
}

void add_buffer_protocol(PyHeapTypeObject* type) {
  type->as_buffer.bf_getbuffer = get_buffer;
  type->ht_type.tp_as_buffer = &type->as_buffer;
}

py::list dtype_table() {
  py::list rows;
  for (int code = 1; code < kDTypeCount; ++code) {
    const DTypeInfo& row = info(static_cast<DType>(code));
    rows.append(py::make_tuple(row.name, code, row.bits));
  }
  return rows;
}

constexpr const char* kDocumentation = R"(An array of any ONNX dtype, on the CPU or on a device.

`Tensor(data, dtype=None, target=None)` shares memory with `data` wherever it can. `data` is a NumPy array,
a PyTorch tensor, anything with `__dlpack__` or the buffer protocol, a scalar or a nested list. An array is
converted to `dtype` as by `astype`; the values of a scalar or a list must fit it.)";

void bind_tensor(py::module_& module) {
  py::class_<Tensor> tensor(module, "Tensor", py::is_final(), py::custom_type_setup(add_buffer_protocol),
                            kDocumentation);
  tensor.attr("__module__") = "sardonyx";
  tensor
      .def(py::init(&construct), py::arg("data"), py::arg("dtype") = py::none(),
           py::arg("target") = py::none())
      .def_property_readonly(
          "dtype", [](const Tensor& self) { return to_python_dtype(self.dtype); }, "The element type.")
      .def_property_readonly("shape", shape_of, "The extent of each axis.")
      .def_property_readonly(
          "target", [](const Tensor& self) { return to_text(self.device()); }, "Where the elements lie.")
      .def("numpy", numpy_of,
           "A NumPy array over the same memory; a copy of strings and of a device's tensor.")
      .def("tobytes", to_bytes, "The elements as ONNX's raw_data: row-major, with sub-byte types packed.")
      .def("bits", bits_of,
           "The same memory as unsigned integers. complex128 gains a last axis of two uint64 values.")
      .def("to", moved_to, py::arg("target"), "The tensor on a target; a copy unless it is there already.");
  bind_dlpack(tensor);
  module.def("tensor_from_raw_data", tensor_from_raw_data);
  module.def("element_count", [](const py::list& dims) { return element_count(to_shape(dims)); });
  module.def("copy_tensor", [](const Tensor& source) { return dense_copy(source, source.device()); });
  module.def("convert_tensor", convert_on_host);
  module.def("dtype_table", dtype_table);
}

const Part kTensorPart(1, bind_tensor);

}  // namespace

DType to_dtype(py::handle dtype) { return dtype_from_name(dtype_class()(dtype).cast<std::string>()); }

py::object to_python_dtype(DType dtype) {
  static py::handle members[kDTypeCount];  // kept for the life of the process
  py::handle& member = members[static_cast<int>(dtype)];
  if (!member) member = dtype_class()(to_text(dtype)).release();
  return py::reinterpret_borrow<py::object>(member);
}

py::object to_python_tensor(Tensor tensor) { return py::cast(std::move(tensor)); }

}  // namespace sardonyx::bindings
