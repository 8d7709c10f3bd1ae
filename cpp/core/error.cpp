#include "core/error.h"

#include <cstdio>

namespace sardonyx {

void Error::locate(std::string_view place) {
  if (!located_) message_ = cat(place, ": ", message_);
  located_ = true;
}

std::string to_text(std::string_view text) { return std::string(text); }

std::string to_text(double number) {
  char text[32];
  std::snprintf(text, sizeof text, "%.9g", number);
  return text;
}

std::string concatenate(std::initializer_list<std::string> pieces) {
  std::string text;
  for (const std::string& piece : pieces) text += piece;
  return text;
}

void throw_error(ErrorKind kind, std::initializer_list<std::string> pieces) {
  throw Error(kind, concatenate(pieces));
}

}  // namespace sardonyx
