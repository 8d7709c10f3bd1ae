#include "bindings/objects.h"

#include "bindings/gil.h"
#include "core/error.h"

namespace sardonyx::bindings {
namespace {

class FeedReader {
 public:
  FeedReader(const std::string& name, const std::string& declared, Device device)
      : name_(name), declared_(declared), device_(device) {}

  Object convert(py::handle data, const InputType& type) const {
    if (data.is_none()) {
      if (!type.is_optional) refuse("None");
      return {};
    }
    if (type.kind == ObjectKind::Sequence) return sequence(data, type.inner.at(0));
    if (type.kind == ObjectKind::Map) return map(data, type);
    return tensor(data, type);
  }

 private:
  [[noreturn]] void refuse(const std::string& got) const {
    fail(ErrorKind::Input, "input '", name_, "' must be ", declared_, ", got ", got, ".");
  }

  Tensor tensor(py::handle data, const InputType& type) const {
    Tensor tensor;
    try {
      tensor = to_tensor(data, type.dtype);
    } catch (Error& error) {
      error.locate(cat("input '", name_, "' must be ", declared_));
      throw;
    }
    if (type.dtype != DType::Undefined && tensor.dtype != type.dtype) {
      refuse(
          cat(tensor, ". Use .astype(\"", type.dtype == DType::String ? "str" : to_text(type.dtype), "\")"));
    }
    const auto fits = [](int64_t declared, int64_t extent) { return declared < 0 || declared == extent; };
    if (type.shape &&
        !std::equal(type.shape->begin(), type.shape->end(), tensor.shape.begin(), tensor.shape.end(), fits)) {
      refuse(to_text(tensor));
    }
    return tensor.device().is_host() || tensor.device() == device_ ? tensor : dense_on_host(tensor);
  }

  Sequence sequence(py::handle data, const InputType& item_type) const {
    if (!py::isinstance<py::list>(data) && !py::isinstance<py::tuple>(data)) {
      refuse(cat(Py_TYPE(data.ptr())->tp_name, ". Pass a list"));
    }
    // The declared shape of a sequence's items is often that of the first alone, and nothing relies on it.
    InputType any_shape = item_type;
    any_shape.shape.reset();
    std::vector<Object> items;
    for (const py::handle item : data) items.push_back(convert(item, any_shape));
    if (item_type.kind == ObjectKind::Sequence || item_type.kind == ObjectKind::Map)
      return {DType::Undefined, std::move(items)};
    const DType dtype = items.empty() ? item_type.dtype : items[0].dtype();
    return {dtype, std::move(items)};
  }

  Dictionary map(py::handle data, const InputType& type) const {
    if (!py::isinstance<py::dict>(data)) refuse(cat(Py_TYPE(data.ptr())->tp_name, ". Pass a dict"));
    const auto column = [&](const char* part, DType dtype) {
      const py::list entries(data.attr(part)());
      if (entries.empty()) return Tensor::empty(dtype, {0});
      return tensor(entries, {.dtype = dtype, .shape = Shape{-1}});
    };
    return {column("keys", type.dtype), column("values", type.inner.at(0).dtype)};
  }

  const std::string& name_;
  const std::string& declared_;
  Device device_;
};

class ResultWriter {
 public:
  explicit ResultWriter(bool as_tensors) : as_tensors_(as_tensors) {}

  py::object convert(const Object& object) {
    switch (object.kind()) {
      case ObjectKind::None: return py::none();
      case ObjectKind::Tensor:
        return as_tensors_ ? to_python_tensor(object.tensor()) : to_numpy(object.tensor());
      case ObjectKind::Map: return map(object.map());
      case ObjectKind::Sequence: break;
    }
    py::list items;
    for (const Object& item : object.sequence().items()) items.append(convert(item));
    return items;
  }

 private:
  static py::list list_of(const Tensor& tensor) { return to_numpy(tensor).attr("tolist")(); }

  // ZipMap gives a map for each row, so their table is converted once.
  py::dict map(const Dictionary& map) {
    if (table_ != map.table) {
      table_ = map.table;
      keys_ = list_of(table_->keys);
      values_ = list_of(table_->values);
    }
    py::dict entries;
    for (size_t i = 0, count = keys_.size(); i < count; ++i) entries[keys_[i]] = values_[map.row * count + i];
    return entries;
  }

  bool as_tensors_;
  std::shared_ptr<const Dictionary::Table> table_;
  py::list keys_, values_;
};

}  // namespace

Object to_object(py::handle data, const InputType& type, const std::string& name, const std::string& declared,
                 Device device) {
  return FeedReader(name, declared, device).convert(data, type);
}

py::object to_python(const Object& object, bool as_tensors) {
  return ResultWriter(as_tensors).convert(object);
}

std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            drop_reference(held->release().ptr());
            delete held;
          }};
}

}  // namespace sardonyx::bindings
