// A kernel or one of its fields, as the host puts it together: a C++ type, and the words of its value.
#pragma once

#include <bit>
#include <string>
#include <vector>

#include "targets/cuda/expression.h"

namespace sardonyx::cuda {

// Calls follow the order of the template's parameters, and that of the struct's fields. The compiler checks
// the total size.
class Part {
 public:
  explicit Part(std::string_view name) : type_(name) {}

  // Template arguments.
  Part& argument(std::string_view text);
  Part& argument(int64_t number) { return argument(std::to_string(number)); }
  Part& argument(DType dtype) { return argument(dtype_in_source(dtype)); }
  Part& argument(const Expression& expression);

  // Fields.
  Part& word(int64_t value);
  Part& words(std::initializer_list<int64_t> values);
  Part& pointer(const std::byte* address);
  Part& extent(int64_t size);
  Part& fields_of(const Part& part);  // a field whose type the struct spells itself

  // Both: a field whose type is a template argument.
  Part& field(const Part& part) { return argument(part.type()).fields_of(part); }

  std::string type() const { return has_arguments_ ? type_ + ">" : type_; }
  const std::vector<int64_t>& words() const { return words_; }
  const std::vector<size_t>& pointers() const { return pointers_; }  // among the words
  const std::vector<const std::string*>& definitions() const { return definitions_; }

 private:
  std::string type_;
  bool has_arguments_ = false;
  std::vector<int64_t> words_;
  std::vector<size_t> pointers_;
  std::vector<const std::string*> definitions_;
};

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
// The exponent of the least power of two that is not below `size`.
inline int ceil_log2(int64_t size) { return size <= 1 ? 0 : std::bit_width(static_cast<uint64_t>(size - 1)); }

}  // namespace sardonyx::cuda
