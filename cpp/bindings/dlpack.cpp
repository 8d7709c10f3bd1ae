// Tensors to and from DLPack capsules, in the versioned form of DLPack 1 and the one before it.
#include <algorithm>
#include <utility>

#include "bindings/exchange.h"
#include "bindings/gil.h"
#include "core/error.h"
#include "core/packing.h"

namespace sardonyx::bindings {
namespace {

// DLPack's binary interface.
enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kExtension = 12, kCudaManaged = 13 };
enum Flag : uint64_t { kReadOnly = 1, kCopied = 2, kSubBytePadded = 4 };
constexpr uint32_t kMajorVersion = 1;
constexpr uint32_t kMinorVersion = 1;  // the first with the narrow floats

struct View {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t rank;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; null for row-major
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";
  View view;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  View view;
};

// With a number of bits, it names a dtype. Strings have none.
int type_code(DType dtype) {
  switch (dtype) {
    case DType::Float16:
    case DType::Float32:
    case DType::Float64: return 2;
    case DType::BFloat16: return 4;
    case DType::Complex64:
    case DType::Complex128: return 5;
    case DType::Bool: return 6;
    case DType::Float8E4M3FN: return 10;
    case DType::Float8E4M3FNUZ: return 11;
    case DType::Float8E5M2: return 12;
    case DType::Float8E5M2FNUZ: return 13;
    case DType::Float8E8M0: return 14;
    case DType::Float6E2M3: return 15;
    case DType::Float6E3M2: return 16;
    case DType::Float4E2M1: return 17;
    default: return is_signed_integer(dtype) ? 0 : is_unsigned_integer(dtype) ? 1 : -1;
  }
}

// As PyTorch's float4_e2m1fn_x2: each element is a byte of narrower ones.
bool has_packed_lanes(const View& view) { return view.lanes > 1 && view.bits * view.lanes == 8; }

DType dtype_of(const View& view) {
  for (int code = 1; code < kDTypeCount && (view.lanes == 1 || has_packed_lanes(view)); ++code) {
    const auto dtype = static_cast<DType>(code);
    if (type_code(dtype) == view.type_code && info(dtype).bits == view.bits) return dtype;
  }
  fail(ErrorKind::Input, "expected one of ONNX's element types, got DLPack type code ", view.type_code,
       " with ", view.bits, " bits and ", view.lanes, " lanes");
}

Device device_of_view(const View& view) {
  if (view.device_type == kCpu || view.device_type == kCudaHost) return {};
  if (view.device_type == kCuda || view.device_type == kCudaManaged) {
    return {Device::Kind::Cuda, view.device_index};
  }
  fail(ErrorKind::Input, "expected a tensor on the CPU or on CUDA, got DLPack device type ",
       view.device_type);
}

DeviceType device_type(Device device) {
  if (device.is_host()) return kCpu;
  return device.kind == Device::Kind::Cuda ? kCuda : kExtension;
}

Tensor import_view(const View& view, uint64_t flags, const py::capsule& owner) {
  const Device device = device_of_view(view);
  if (view.rank < 0) fail(ErrorKind::Input, "a DLPack tensor has ", view.rank, " axes");
  Tensor tensor{dtype_of(view), Shape(view.shape, view.shape + view.rank)};
  if (tensor.size() > 0 && !view.data) fail(ErrorKind::Input, "the tensor ", tensor, " has no data");
  tensor.strides = view.strides ? Shape(view.strides, view.strides + view.rank) : dense_strides(tensor.shape);
  tensor.data = static_cast<std::byte*>(view.data) + view.byte_offset;
  lend(tensor, buffer_holding(owner));
  tensor.buffer->device = device;
  tensor.buffer->read_only = (flags & kReadOnly) != 0;

  if (has_packed_lanes(view)) {
    const DType dtype = std::exchange(tensor.dtype, DType::UInt8);
    const Tensor bytes = dense_on_host(tensor);
    // The lanes lie along the last axis.
    Shape shape = bytes.rank() == 0 ? Shape{1} : bytes.shape;
    shape.back() *= view.lanes;
    const Tensor unpacked = from_raw_data(dtype, shape, {bytes.data, bytes.bytes()});
    return device.is_host() ? unpacked : dense_copy(unpacked, device);
  }
  if (view.bits < 8 && !(flags & kSubBytePadded)) {
    if (!device.is_host() || !tensor.is_dense()) {
      fail(ErrorKind::Input, "a packed tensor of ", tensor.dtype, " must be contiguous and on the CPU");
    }
    return from_raw_data(tensor.dtype, tensor.shape,
                         {tensor.data, raw_data_size(tensor.dtype, tensor.shape)});
  }
  const int alignment = size_of(tensor.dtype) / (is_complex(tensor.dtype) ? 2 : 1);
  if (reinterpret_cast<uintptr_t>(tensor.data) % alignment == 0) return tensor;
  if (!device.is_host()) fail(ErrorKind::Input, "a device tensor must be aligned to ", alignment, " bytes");
  // NumPy copies what is misaligned.
  return from_numpy(to_numpy(tensor));
}

template <class Managed>
Managed* contents(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, Managed::kName)) return nullptr;
  return static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
}

// Takes over the duty to call the deleter. The owner is a Python object, because deleters often take the GIL.
template <class Managed>
py::capsule consume(py::handle capsule, Managed* managed) {
  py::capsule owner(managed, [](void* pointer) {
    auto* held = static_cast<Managed*>(pointer);
    if (held->deleter) held->deleter(held);
  });
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  return owner;
}

template <class Managed>
py::object make_capsule(Tensor tensor, Managed header) {
  struct Export {
    Managed managed;
    Tensor tensor;
  };
  auto* exported = new Export{header, std::move(tensor)};
  Tensor& held = exported->tensor;
  exported->managed.context = exported;
  exported->managed.deleter = [](Managed* managed) {
    // A consumer may call it on any thread, and freeing a device's memory takes a lock.
    std::optional<Working> working;
    if (!holds_gil()) working.emplace();
    delete static_cast<Export*>(managed->context);
  };
  exported->managed.view = {.data = held.data,
                            .device_type = device_type(held.device()),
                            .device_index = held.device().index,
                            .rank = held.rank(),
                            .type_code = static_cast<uint8_t>(type_code(held.dtype)),
                            .bits = static_cast<uint8_t>(info(held.dtype).bits),
                            .lanes = 1,
                            .shape = held.shape.data(),
                            .strides = held.strides.data()};
  PyObject* capsule = PyCapsule_New(&exported->managed, Managed::kName, [](PyObject* dropped) {
    if (auto* unused = contents<Managed>(dropped)) unused->deleter(unused);
  });
  if (capsule) return py::reinterpret_steal<py::object>(capsule);
  delete exported;
  throw py::error_already_set();
}

py::tuple dlpack_device(const Tensor& tensor) {
  return py::make_tuple(static_cast<int>(device_type(tensor.device())), tensor.device().index);
}

// Our own work on a tensor has ended before Python sees it. A borrowed one may still be in the making, which
// only the legacy default stream knows to wait for; reading an element waits for that stream.
void make_ready_for(const Tensor& tensor, py::handle stream) {
  constexpr int64_t kUnordered = -1, kLegacyDefault = 1;
  const int64_t consumer = stream.is_none() ? kLegacyDefault : stream.cast<int64_t>();
  if (tensor.device().kind != Device::Kind::Cuda || !tensor.buffer->borrowed || tensor.size() == 0) return;
  if (consumer == kUnordered || consumer == kLegacyDefault) return;
  dense_copy({tensor.dtype, {}, {}, tensor.data, tensor.buffer}, Device{});
}

py::object to_dlpack(Tensor& tensor, py::handle stream, py::handle max_version, py::handle dl_device,
                     py::handle copy) {
  const bool versioned = !max_version.is_none() && max_version[py::int_(0)].cast<uint32_t>() >= kMajorVersion;
  const bool sub_byte = info(tensor.dtype).bits < 8;
  if (type_code(tensor.dtype) < 0) throw py::buffer_error("DLPack has no type for strings");
  if (sub_byte && !versioned) {
    throw py::buffer_error(cat("a tensor of ", tensor.dtype, " needs DLPack 1.1 or later"));
  }

  Device device = tensor.device();
  if (!dl_device.is_none() && !dl_device.equal(dlpack_device(tensor))) {
    const auto [type, index] = dl_device.cast<std::pair<int, int>>();
    if (type != kCpu && type != kCuda)
      throw py::buffer_error(cat("cannot export to DLPack device type ", type));
    device = type == kCpu ? Device{} : Device{Device::Kind::Cuda, index};
  }
  const bool cannot_share = device != tensor.device() || (tensor.buffer->read_only && !versioned);
  // DLPack allows negative strides, but PyTorch does not survive them: they go out only under copy=False.
  const bool reversed =
      std::any_of(tensor.strides.begin(), tensor.strides.end(), [](int64_t s) { return s < 0; });
  const bool copied = copy.is_none() ? cannot_share || reversed : copy.cast<bool>();
  if (cannot_share && !copied) {
    throw py::buffer_error("a copy is needed for another device, or for read-only memory before DLPack 1.0");
  }

  Tensor exported = copied ? dense_copy(tensor, device) : set_apart(tensor);
  make_ready_for(exported, stream);
  if (!versioned) return make_capsule(std::move(exported), Unversioned{});
  uint64_t flags = 0;
  if (exported.buffer->read_only) flags |= kReadOnly;
  if (copied) flags |= kCopied;
  if (sub_byte) flags |= kSubBytePadded;
  return make_capsule(std::move(exported),
                      Versioned{.major = kMajorVersion, .minor = kMinorVersion, .flags = flags});
}

}  // namespace

Tensor from_dlpack(py::handle capsule) {
  if (auto* managed = contents<Versioned>(capsule.ptr())) {
    if (managed->major != kMajorVersion) {
      fail(ErrorKind::Input, "expected DLPack version ", kMajorVersion, ", got ", managed->major);
    }
    return import_view(managed->view, managed->flags, consume(capsule, managed));
  }
  if (auto* managed = contents<Unversioned>(capsule.ptr())) {
    return import_view(managed->view, 0, consume(capsule, managed));
  }
  fail(ErrorKind::Input, "expected an unused DLPack capsule, got ", std::string(py::repr(capsule)));
}

void bind_dlpack(py::class_<Tensor>& tensor_class) {
  tensor_class.def("__dlpack_device__", dlpack_device)
      .def("__dlpack__", to_dlpack, py::kw_only(), py::arg("stream") = py::none(),
           py::arg("max_version") = py::none(), py::arg("dl_device") = py::none(),
           py::arg("copy") = py::none());
}

}  // namespace sardonyx::bindings
