#include "ir/constant.h"

#include <atomic>
#include <utility>

#include "core/error.h"

namespace sardonyx::ir {
namespace {

// Lowerings make their small constants anew for each plan, so those are known by their contents.
constexpr size_t kLargestKeyedByContents = 1024;

std::string fresh_key() {
  static std::atomic<uint64_t> next_identity;
  return cat("#", next_identity++);
}

std::string key_for(const Tensor& tensor) {
  if (tensor.bytes() > kLargestKeyedByContents) return fresh_key();
  return to_text(tensor).append(reinterpret_cast<const char*>(tensor.data), tensor.bytes());
}

}  // namespace

Constant::Constant(Tensor dense_host_tensor)
    : dtype_(dense_host_tensor.dtype),
      shape_(dense_host_tensor.shape),
      tensor_(std::move(dense_host_tensor)) {
  ensure(tensor_.is_dense() && tensor_.device().is_host(), "a constant must be dense and on the host");
  tensor_.buffer->read_only = true;
  key_ = key_for(tensor_);
}

Constant::Constant(DType dtype, Shape shape, std::function<Tensor()> build)
    : dtype_(dtype),
      shape_(std::move(shape)),
      key_(fresh_key()),
      tensor_{dtype, shape_, dense_strides(shape_)},
      restore_(std::move(build)) {}

Tensor Constant::tensor() const {
  const std::lock_guard lock(mutex_);
  if (tensor_.buffer) return tensor_;
  Tensor held = tensor_;
  held.buffer = released_.lock();
  if (held.buffer) return held;
  // What was asked for once will be asked for again, but only its users keep it.
  held = restore_();
  held.buffer->read_only = true;
  released_ = held.buffer;
  tensor_.data = held.data;
  return held;
}

void Constant::release(std::function<Tensor()> restore) const {
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_released_, true)) return;
  restore_ = std::move(restore);
  if (tensor_.buffer) released_ = tensor_.buffer;
  tensor_.buffer.reset();
}

std::shared_ptr<void> Constant::find_or_derive(const std::string& transform,
                                               const std::function<std::shared_ptr<void>()>& make) const {
  {
    const std::lock_guard lock(mutex_);
    if (auto found = derived_[transform].lock()) return found;
  }
  // Unlocked, because `make` reads this constant. If two threads race, the first result is kept.
  std::shared_ptr<void> made = make();
  const std::lock_guard lock(mutex_);
  if (auto found = derived_[transform].lock()) return found;
  derived_[transform] = made;
  return made;
}

}  // namespace sardonyx::ir
