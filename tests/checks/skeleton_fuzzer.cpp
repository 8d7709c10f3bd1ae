// libFuzzer's entry point for the walk over protobuf's wire format.
#include <cstdlib>

#include "core/error.h"
#include "core/skeleton.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace sardonyx;
  std::string skeleton;
  try {
    skeleton = model_skeleton(ByteSource(std::as_bytes(std::span(data, size))));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Model && error.kind() != ErrorKind::Unsupported) throw;
    return 0;
  }
  // A skeleton is no larger than its model, is well formed, and has nothing left to strip.
  if (skeleton.size() > size || model_skeleton(ByteSource(std::as_bytes(std::span(skeleton)))) != skeleton)
    std::abort();
  return 0;
}
