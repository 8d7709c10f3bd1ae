// A tensor that never changes, shared by every plan of a model, with the forms derived from it.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "core/tensor.h"

namespace sardonyx::ir {

class Constant {
 public:
  explicit Constant(Tensor dense_host_tensor);
  // Holds no elements: `build` makes them when they are asked for, until `release` gives another way.
  Constant(DType dtype, Shape shape, std::function<Tensor()> build);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  // Equal keys mean equal contents.
  const std::string& key() const { return key_; }

  // Dense, on the host. Rebuilt if it was released and nobody has kept it.
  Tensor tensor() const;
  // Lets go of the elements, because `restore` can give them back: a packed matrix replaces its source.
  // `restore` must not own this Constant.
  void release(std::function<Tensor()> restore) const;

  // The form of this constant that `transform` names (packed, folded, uploaded). It is made once, and
  // shared for as long as someone holds it.
  template <class T>
  std::shared_ptr<T> derived(const std::string& transform,
                             const std::function<std::shared_ptr<T>()>& make) const {
    return std::static_pointer_cast<T>(
        find_or_derive(transform, [&] { return std::shared_ptr<void>(make()); }));
  }

 private:
  std::shared_ptr<void> find_or_derive(const std::string& transform,
                                       const std::function<std::shared_ptr<void>()>& make) const;

  DType dtype_;
  Shape shape_;
  std::string key_;
  mutable std::mutex mutex_;
  mutable Tensor tensor_;
  mutable std::weak_ptr<Buffer> released_;
  mutable std::function<Tensor()> restore_;
  mutable bool is_released_ = false;
  mutable std::unordered_map<std::string, std::weak_ptr<void>> derived_;
};

}  // namespace sardonyx::ir
