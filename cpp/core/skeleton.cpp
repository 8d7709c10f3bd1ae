#include "core/skeleton.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace sardonyx {
namespace {

// Smaller messages are copied as they are, unread.
constexpr uint64_t kSmallestWeight = 1024;
// protobuf's own parsers stop here too.
constexpr int kMaxDepth = 100;

enum class Message : uint8_t { Other, Model, Function, Graph, Node, Attribute, Tensor };
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

// Field numbers from onnx.proto.
constexpr uint64_t kDataType = 2;
constexpr uint64_t kFloatData = 4;
constexpr uint64_t kFloats = 7, kStrings = 9;  // of an attribute, with its ints between them
constexpr uint64_t kRawData = 9;
constexpr uint64_t kExternalData = 13;
constexpr uint64_t kDataLocation = 14;

Message child_of(Message parent, uint64_t field) {
  using enum Message;
  switch (parent) {
    case Model: return field == 7 ? Graph : field == 25 ? Function : Other;
    case Function: return field == 7 ? Node : Other;
    case Graph: return field == 1 ? Node : field == 5 ? Message::Tensor : Other;
    case Node: return field == 5 ? Attribute : Other;
    case Attribute: return field == 5 ? Message::Tensor : field == 6 ? Graph : Other;
    default: return Other;
  }
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes += static_cast<char>(value);
}

std::string bytes_field(uint64_t number, const std::string& payload) {
  return varint(number << 3 | kBytes) + varint(payload.size()) + payload;
}

std::string external_entry(const std::string& key, const std::string& value) {
  return bytes_field(kExternalData, bytes_field(1, key) + bytes_field(2, value));
}

struct Field {
  uint64_t number = 0;
  uint64_t type = kVarint;
  uint64_t begin = 0;
  uint64_t payload = 0;  // where it starts; for a varint, its value
  uint64_t end = 0;

  bool is_large() const { return type == kBytes && end - payload >= kSmallestWeight; }
};

class Walk {
 public:
  explicit Walk(const ByteSource& source) : source_(source) {}

  std::string strip(Message message, uint64_t position, uint64_t end, int depth) {
    if (depth > kMaxDepth)
      fail(ErrorKind::Unsupported, "subgraphs may nest at most ", kMaxDepth / 3 - 1, " deep");
    if (message == Message::Tensor) return strip_tensor(position, end);
    std::string kept;
    uint64_t unchanged = position;
    while (position < end) {
      const Field field = next_field(position, end);
      // A list holds no weights, and a forest's has a field for each of a million elements.
      if (message == Message::Attribute && field.number >= kFloats && field.number <= kStrings) break;
      const Message child = child_of(message, field.number);
      if (child == Message::Other || !field.is_large()) continue;
      append(kept, unchanged, field.begin);
      kept += bytes_field(field.number, strip(child, field.payload, field.end, depth + 1));
      unchanged = position;
    }
    append(kept, unchanged, end);
    return kept;
  }

 private:
  std::string strip_tensor(uint64_t begin, uint64_t end) {
    Field data;
    int data_fields = 0;
    bool is_float32 = false;
    bool is_external = false;
    for (uint64_t position = begin; position < end;) {
      const Field field = next_field(position, end);
      if (field.number == kDataType) is_float32 = field.payload == static_cast<uint64_t>(DType::Float32);
      if (field.number == kDataLocation) is_external = field.payload != 0;
      if (field.number != kRawData && field.number != kFloatData) continue;
      data = field;
      ++data_fields;
    }
    std::string kept;
    // Packed float_data is the same bytes as raw_data.
    if (data_fields != 1 || !data.is_large() || is_external || (data.number == kFloatData && !is_float32)) {
      append(kept, begin, end);
      return kept;
    }
    append(kept, begin, data.begin);
    append(kept, data.end, end);
    return kept + external_entry("location", "#") + external_entry("offset", std::to_string(data.payload)) +
           external_entry("length", std::to_string(data.end - data.payload)) + varint(kDataLocation << 3) +
           varint(1);
  }

  Field next_field(uint64_t& position, uint64_t end) {
    Field field{.begin = position};
    const uint64_t key = next_varint(position, end);
    field.number = key >> 3;
    field.type = key & 7;
    require(field.number != 0 && (field.type <= kBytes || field.type == kFixed32),
            "this is not an ONNX model: no protobuf field starts at byte ", field.begin);
    if (field.type == kVarint) {
      field.payload = next_varint(position, end);
    } else {
      const uint64_t length = field.type == kBytes     ? next_varint(position, end)
                              : field.type == kFixed64 ? 8
                                                       : 4;
      require(length <= end - position, "the model is cut short or damaged: the field at byte ", field.begin,
              " takes ", length, " bytes, and ", end - position, " are left");
      field.payload = position;
      position += length;
    }
    field.end = position;
    return field;
  }

  uint64_t next_varint(uint64_t& position, uint64_t end) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      require(position < end, "the model is cut short or damaged at byte ", position);
      const auto byte = std::to_integer<uint64_t>(byte_at(position++));
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    fail(ErrorKind::Model, "this is not an ONNX model: the number before byte ", position, " does not end");
  }

  std::byte byte_at(uint64_t position) {
    if (position < window_start_ || position - window_start_ >= window_size_) {
      window_start_ = position;
      window_size_ = std::min<uint64_t>(window_.size(), source_.size() - position);
      source_.read(position, std::span(window_).first(window_size_));
    }
    return window_[position - window_start_];
  }

  void append(std::string& text, uint64_t begin, uint64_t end) const {
    text.resize(text.size() + (end - begin));
    source_.read(begin, std::as_writable_bytes(std::span(text).last(end - begin)));
  }

  const ByteSource& source_;
  std::array<std::byte, 4096> window_{};
  uint64_t window_start_ = 0;
  uint64_t window_size_ = 0;
};

}  // namespace

std::string model_skeleton(const ByteSource& model) {
  return Walk(model).strip(Message::Model, 0, model.size(), 0);
}

}  // namespace sardonyx
