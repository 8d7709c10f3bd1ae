// The engine's one exception type, and the helpers that compose its messages.
#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace sardonyx {

// Each kind is a class of its own in Python.
enum class ErrorKind : uint8_t { Model, Unsupported, Input, Target, OutOfMemory, Internal };

class Error : public std::exception {
 public:
  Error(ErrorKind kind, std::string message) : kind_(kind), message_(std::move(message)) {}

  ErrorKind kind() const { return kind_; }
  const char* what() const noexcept override { return message_.c_str(); }
  // Puts "place: " in front of the message. The innermost place wins; later ones are ignored.
  void locate(std::string_view place);

 private:
  ErrorKind kind_;
  std::string message_;
  bool located_ = false;
};

// Types join in by overloading to_text in their own namespace.
std::string to_text(std::string_view text);
std::string to_text(double number);
template <std::integral T>
std::string to_text(T number) {
  return std::to_string(number);
}
template <class T>
std::string to_text(const std::vector<T>& items) {
  std::string text = "[";
  for (size_t i = 0; i < items.size(); ++i) text.append(i ? ", " : "").append(to_text(items[i]));
  return text + "]";
}

std::string concatenate(std::initializer_list<std::string> pieces);
[[noreturn]] void throw_error(ErrorKind kind, std::initializer_list<std::string> pieces);

template <class... Pieces>
std::string cat(const Pieces&... pieces) {
  return concatenate({to_text(pieces)...});
}

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Pieces&... pieces) {
  throw_error(kind, {to_text(pieces)...});
}

// For what a valid model guarantees. Say what was expected, then what came.
template <class... Pieces>
void require(bool condition, const Pieces&... pieces) {
  if (!condition) fail(ErrorKind::Model, pieces...);
}

// For what the engine guarantees itself.
template <class... Pieces>
void ensure(bool condition, const Pieces&... pieces) {
  if (!condition) fail(ErrorKind::Internal, "internal error: ", pieces...);
}

}  // namespace sardonyx
