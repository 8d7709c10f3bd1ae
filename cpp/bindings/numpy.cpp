// Tensors to and from NumPy arrays. The only file that uses NumPy's C API.
#include "bindings/exchange.h"
#include "core/error.h"
#include "core/strings.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

namespace sardonyx::bindings {
namespace {

// Bytes that are not UTF-8 survive the trip through str.
constexpr const char* kUndecodable = "surrogateescape";

PyArray_Descr* descriptors[kDTypeCount];  // by DType; kept for the life of the process

py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

PyArrayObject* as_array(py::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

// NumPy's constructors steal a reference to their descriptor.
PyArray_Descr* new_descriptor(DType dtype) {
  PyArray_Descr* descriptor = descriptors[static_cast<int>(dtype)];
  Py_INCREF(descriptor);
  return descriptor;
}

DType dtype_of(PyArray_Descr* descriptor) {
  for (int code = 1; code < kDTypeCount; ++code) {
    if (descriptors[code]->typeobj == descriptor->typeobj) return static_cast<DType>(code);
  }
  switch (descriptor->type_num) {
    // Whichever of long and long long is not int64.
    case NPY_LONG:
    case NPY_LONGLONG: return DType::Int64;
    case NPY_ULONG:
    case NPY_ULONGLONG: return DType::UInt64;
    case NPY_STRING:
    case NPY_UNICODE:
    case NPY_VSTRING: return DType::String;
    default:
      fail(ErrorKind::Input, "expected an array of one of ONNX's element types, got dtype ",
           std::string(py::str(reinterpret_cast<PyObject*>(descriptor))));
  }
}

py::object dense_array(py::handle array, DType dtype) {
  return owned(PyArray_FromArray(as_array(array), new_descriptor(dtype), NPY_ARRAY_CARRAY_RO));
}

StringHandle intern(StringPool& pool, py::handle item) {
  if (PyBytes_Check(item.ptr())) return pool.intern(py::reinterpret_borrow<py::bytes>(item));
  if (!PyUnicode_Check(item.ptr())) {
    fail(ErrorKind::Input, "an array of objects must hold str or bytes, got ", Py_TYPE(item.ptr())->tp_name,
         ". For numbers, use np.stack or astype.");
  }
  PyObject* encoded = PyUnicode_AsEncodedString(item.ptr(), "utf-8", kUndecodable);
  if (!encoded) fail(ErrorKind::Input, "a string is not valid Unicode: ", py::error_already_set().what());
  return pool.intern(py::reinterpret_steal<py::bytes>(encoded));
}

Tensor from_strings(py::handle array, Shape shape) {
  const py::object objects = dense_array(array, DType::String);
  auto* const* item = static_cast<PyObject* const*>(PyArray_DATA(as_array(objects)));
  Tensor tensor = Tensor::empty(DType::String, std::move(shape));
  for (StringHandle& handle : tensor.elements<StringHandle>()) {
    handle = intern(*tensor.buffer->strings, *item ? *item : Py_None);
    ++item;
  }
  return tensor;
}

py::object to_strings(const Tensor& tensor) {
  const Tensor dense = dense_on_host(tensor);
  py::object array = owned(
      PyArray_SimpleNew(dense.rank(), reinterpret_cast<const npy_intp*>(dense.shape.data()), NPY_OBJECT));
  auto** item = static_cast<PyObject**>(PyArray_DATA(as_array(array)));
  for (const StringHandle handle : dense.elements<StringHandle>()) {
    const std::string_view text = text_of(handle);
    Py_XSETREF(*item,
               owned(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), kUndecodable)).release().ptr());
    ++item;
  }
  return array;
}

// The values under a mask are not the array's.
void refuse_masked_values(py::handle array) {
  if (py::hasattr(array, "mask") && py::module_::import("numpy.ma").attr("is_masked")(array).cast<bool>()) {
    fail(ErrorKind::Input, "the array has masked values. Use .filled(value).");
  }
}

void drop_buffer(PyObject* capsule) {
  delete static_cast<std::shared_ptr<Buffer>*>(PyCapsule_GetPointer(capsule, nullptr));
}

void import_numpy(py::module_& /*module*/) {
  if (PyArray_ImportNumPyAPI() < 0) throw py::error_already_set();
  py::module_::import("ml_dtypes");  // teaches NumPy the names of the narrow types
  for (int code = 1; code < kDTypeCount; ++code) {
    const auto dtype = static_cast<DType>(code);
    const py::str name(dtype == DType::String ? "object" : to_text(dtype));
    if (!PyArray_DescrConverter(name.ptr(), &descriptors[code])) throw py::error_already_set();
  }
}

const Part kNumpyPart(0, import_numpy);

}  // namespace

bool is_numpy_array(py::handle data) { return PyArray_Check(data.ptr()); }

Tensor from_numpy(py::handle data) {
  PyArrayObject* array = as_array(data);
  if (!PyArray_CheckExact(data.ptr())) refuse_masked_values(data);
  const int rank = PyArray_NDIM(array);
  Tensor tensor{dtype_of(PyArray_DESCR(array)), Shape(PyArray_DIMS(array), PyArray_DIMS(array) + rank)};
  if (tensor.dtype == DType::String) return from_strings(data, std::move(tensor.shape));

  bool viewable = PyArray_ISALIGNED(array) && PyArray_ISNOTSWAPPED(array);
  if (PyArray_IS_C_CONTIGUOUS(array)) {
    tensor.strides = dense_strides(tensor.shape);
  } else {
    const int width = size_of(tensor.dtype);
    for (int axis = 0; axis < rank; ++axis) {
      viewable &= PyArray_STRIDE(array, axis) % width == 0 || tensor.shape[axis] == 1;
      tensor.strides.push_back(PyArray_STRIDE(array, axis) / width);
    }
  }
  if (!viewable) return from_numpy(dense_array(data, tensor.dtype));
  tensor.data = static_cast<std::byte*>(PyArray_DATA(array));
  lend(tensor, buffer_holding(data));
  tensor.buffer->read_only = !PyArray_ISWRITEABLE(array);
  return tensor;
}

py::object to_numpy(const Tensor& tensor) {
  if (tensor.dtype == DType::String) return to_strings(tensor);
  if (!tensor.device().is_host()) return to_numpy(dense_on_host(tensor));
  static_assert(sizeof(npy_intp) == sizeof(int64_t));
  npy_intp shape[kMaxRank];
  npy_intp strides[kMaxRank];
  const int width = size_of(tensor.dtype);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    shape[axis] = tensor.shape[axis];
    strides[axis] = tensor.strides[axis] * width;
  }
  py::object array =
      owned(PyArray_NewFromDescr(&PyArray_Type, new_descriptor(tensor.dtype), tensor.rank(), shape, strides,
                                 tensor.data, tensor.buffer->read_only ? 0 : NPY_ARRAY_WRITEABLE, nullptr));
  // An empty tensor may have no address, and then NumPy has allocated.
  if (!tensor.data) return array;
  auto holder = std::make_unique<std::shared_ptr<Buffer>>(tensor.buffer);
  py::object base = owned(PyCapsule_New(holder.get(), nullptr, drop_buffer));
  std::ignore = holder.release();
  if (PyArray_SetBaseObject(as_array(array), base.release().ptr()) < 0) throw py::error_already_set();
  return array;
}

}  // namespace sardonyx::bindings
