#include "core/object.h"

#include <atomic>

#include "core/error.h"

namespace sardonyx {

// The slots past `claimed` are spare. The one sequence that ends at `claimed` may take the next.
struct Sequence::Items {
  std::vector<Object> slots;
  std::atomic<size_t> claimed;
};

Sequence::Sequence(DType dtype, std::vector<Object> items)
    : dtype_(dtype), items_(std::make_shared<Items>()), size_(items.size()) {
  items_->slots = std::move(items);
  items_->claimed = size_;
}

std::span<const Object> Sequence::items() const { return {items_->slots.data(), size_}; }

Sequence Sequence::appended(Object item) const {
  Sequence grown = *this;
  size_t expected = size_;
  if (size_ == items_->slots.size() || !items_->claimed.compare_exchange_strong(expected, size_ + 1)) {
    grown.items_ = std::make_shared<Items>();
    grown.items_->slots.assign(items().begin(), items().end());
    grown.items_->slots.resize(2 * size_ + 1);
    grown.items_->claimed = size_ + 1;
  }
  if (item.kind() == ObjectKind::Tensor) grown.dtype_ = item.dtype();
  grown.items_->slots[grown.size_++] = std::move(item);
  return grown;
}

DType Object::dtype() const {
  switch (kind()) {
    case ObjectKind::Tensor: return tensor().dtype;
    case ObjectKind::Sequence: return sequence().dtype();
    case ObjectKind::Map: return map().table->values.dtype;
    default: return DType::Undefined;
  }
}

const Tensor& Object::tensor() const {
  require(kind() == ObjectKind::Tensor, "expected a tensor, got ", *this);
  return std::get<Tensor>(held_);
}

const Sequence& Object::sequence() const {
  require(kind() == ObjectKind::Sequence, "expected a sequence, got ", *this);
  return std::get<Sequence>(held_);
}

const Dictionary& Object::map() const {
  require(kind() == ObjectKind::Map, "expected a map, got ", *this);
  return std::get<Dictionary>(held_);
}

std::string to_text(ObjectKind kind) {
  constexpr const char* kNames[] = {"an empty optional", "a tensor", "a sequence", "a map"};
  return kNames[static_cast<int>(kind)];
}

std::string to_text(const Object& object) {
  return object.kind() == ObjectKind::Tensor ? to_text(object.tensor()) : to_text(object.kind());
}

}  // namespace sardonyx
