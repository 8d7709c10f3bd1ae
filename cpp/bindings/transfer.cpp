// Copies of tensors, within the host and between it and devices.
#include <map>

#include "bindings/exchange.h"
#include "bindings/gil.h"
#include "core/error.h"
#include "runtime/target.h"

namespace sardonyx::bindings {
namespace {

// Guarded by the GIL, and never destroyed: a driver may be gone before static destructors run.
runtime::Target& shared_target(const std::string& name) {
  static auto* const targets = new std::map<std::string, std::shared_ptr<runtime::Target>>;
  auto found = targets->find(name);
  if (found == targets->end()) found = targets->emplace(name, runtime::create_target(name)).first;
  return *found->second;
}

class ActiveStream {
 public:
  explicit ActiveStream(runtime::Target& target) : stream_(target.create_stream()) { stream_->enter(); }
  ~ActiveStream() { stream_->leave(); }
  runtime::Stream* operator->() const { return stream_.get(); }

 private:
  std::unique_ptr<runtime::Stream> stream_;
};

// Copies to the tensor on `device` that `place` gives.
Tensor transfer(const Tensor& tensor, Device device, const std::function<Tensor(runtime::Target&)>& place) {
  const Device source = tensor.device();
  if (source != device && !source.is_host() && !device.is_host())
    return transfer(dense_copy(tensor, Device{}), device, place);
  runtime::Target& target = shared_target(to_text(device.is_host() ? source : device));
  const WithoutGil unlocked;
  const ActiveStream stream(target);
  Tensor copy = place(target);
  if (tensor.size() > 0) stream->copy(tensor, copy);
  stream->synchronize();
  return copy;
}

}  // namespace

Device device_of(const std::string& target) { return shared_target(target).device(); }

void copy_into(const Tensor& from, const Tensor& to) {
  transfer(from, to.device(), [&](runtime::Target&) { return to; });
}

Tensor dense_copy(const Tensor& tensor, Device device) {
  return transfer(tensor, device, [&](runtime::Target& target) {
    Tensor copy =
        Tensor::over(device.is_host() ? allocate_host(tensor.bytes()) : target.allocate(tensor.bytes()),
                     tensor.dtype, tensor.shape);
    copy.buffer->strings = tensor.buffer->strings;
    return copy;
  });
}

Tensor dense_on_host(const Tensor& tensor) {
  return tensor.device().is_host() && tensor.is_dense() ? tensor : dense_copy(tensor, Device{});
}

}  // namespace sardonyx::bindings
