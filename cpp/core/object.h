// Anything that an edge of an ONNX graph can carry.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "core/tensor.h"

namespace sardonyx {

class Object;

// An optional is either None or the object that it holds.
enum class ObjectKind : uint8_t { None, Tensor, Sequence, Map };

// An immutable list. Sequences that grow from one another share their items, so a loop that appends
// takes linear time.
class Sequence {
 public:
  Sequence(DType dtype, std::vector<Object> items);

  DType dtype() const { return dtype_; }  // of its tensors; Undefined if it holds maps or nothing says
  size_t size() const { return size_; }
  std::span<const Object> items() const;
  Sequence appended(Object item) const;

 private:
  struct Items;
  DType dtype_;
  std::shared_ptr<Items> items_;
  size_t size_;
};

// One row of a table. ZipMap's maps share theirs, so that each costs no memory of its own.
struct Dictionary {
  // One-dimensional host tensors: a row has a value for each key, and follows the row before it.
  struct Table {
    Tensor keys;
    Tensor values;
  };

  Dictionary(Tensor keys, Tensor values)
      : table(std::make_shared<const Table>(Table{std::move(keys), std::move(values)})) {}
  const Tensor& keys() const { return table->keys; }
  Tensor values() const { return table->values.narrowed(0, row * keys().size(), keys().size()); }

  std::shared_ptr<const Table> table;
  int64_t row = 0;
};

class Object {
 public:
  Object() = default;
  Object(Tensor tensor) : held_(std::move(tensor)) {}
  Object(Sequence sequence) : held_(std::move(sequence)) {}
  Object(Dictionary map) : held_(std::move(map)) {}

  ObjectKind kind() const { return static_cast<ObjectKind>(held_.index()); }
  DType dtype() const;  // of a tensor, a sequence's tensors or a map's values
  // Each raises ModelError for another kind.
  const Tensor& tensor() const;
  const Sequence& sequence() const;
  const Dictionary& map() const;

 private:
  std::variant<std::monostate, Tensor, Sequence, Dictionary> held_;
};

std::string to_text(ObjectKind kind);
std::string to_text(const Object& object);  // its type

}  // namespace sardonyx
