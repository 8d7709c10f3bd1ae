// Reference-counted memory, on the host or on a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace sardonyx {

class StringPool;

struct Device {
  enum class Kind : uint8_t { Cpu, Cuda, CudaSimulator };
  Kind kind = Kind::Cpu;
  int index = 0;

  bool is_host() const { return kind == Kind::Cpu; }
  bool operator==(const Device&) const = default;
};
std::string to_text(Device device);  // the name of its target

// A cache line, and the widest vector.
constexpr size_t kAlignment = 64;

struct Buffer {
  std::byte* data = nullptr;
  size_t bytes = 0;
  Device device;
  bool borrowed = false;  // another library allocated it, and may hold it too
  bool read_only = false;
  std::shared_ptr<void> owner;          // releases the memory
  std::shared_ptr<StringPool> strings;  // keeps alive the strings whose handles are stored here
};

// Uninitialised and aligned. OutOfMemoryError if it cannot be had.
std::shared_ptr<Buffer> allocate_host(size_t bytes);

}  // namespace sardonyx
