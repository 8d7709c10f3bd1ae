#include "targets/cuda/dispatch.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "targets/cuda/stream.h"

namespace sardonyx::cuda {
namespace {

// Leaves room for padding to whole tiles, and for the sum of two offsets.
constexpr double kNarrowIndexLimit = 1 << 29;
constexpr size_t kParameterBytes = 4096;
// Where a rehearsal pretends that scratch memory is.
constexpr uintptr_t kAlignedAddress = 256;

bool is_set_to(const char* variable, std::string_view value) {
  const char* text = std::getenv(variable);
  return text && text == value;
}

}  // namespace

Settings Settings::from_environment() {
  return {!is_set_to("SARDONYX_CUDA_LIBRARIES", "0"), is_set_to("SARDONYX_CUDA_INDEX_BITS", "64")};
}

Dispatch::Dispatch(Gpu& gpu, Settings settings, const Launch& launch, Stream* stream)
    : gpu_(gpu), settings_(settings), stream_(stream), wide_(settings.wide_indices) {
  for (const Argument& input : launch.inputs) allow(input, false);
  for (const Argument& operand : launch.operands) allow(operand, false);
  for (const Argument& output : launch.outputs) allow(output, true);
}

void Dispatch::expect(double count) { wide_ = wide_ || count >= kNarrowIndexLimit; }

void Dispatch::allow(const Argument& argument, bool writable) {
  int64_t lowest = 0, highest = 0;
  double count = 1;
  bool empty = false;
  for (size_t axis = 0; axis < argument.shape.size(); ++axis) {
    const int64_t size = std::max<int64_t>(argument.shape[axis], 1);
    (argument.strides[axis] < 0 ? lowest : highest) += (size - 1) * argument.strides[axis];
    count *= static_cast<double>(size);
    empty = empty || argument.shape[axis] == 0;
  }
  expect(count);
  expect(static_cast<double>(highest - lowest));
  const int width = size_of(argument.dtype);
  if (argument.data && !empty)
    regions_.push_back({argument.data + lowest * width, argument.data + (highest + 1) * width, writable});
}

std::byte* Dispatch::scratch(size_t bytes) {
  if (!stream_) return reinterpret_cast<std::byte*>(kAlignedAddress);
  std::byte* data = scratch_.emplace_back(stream_->allocate(bytes))->data;
  regions_.push_back({data, data + bytes, true});
  return data;
}

Argument Dispatch::scratch(DType dtype, const Shape& shape) {
  return dense_argument(dtype, shape, scratch(element_count(shape) * size_of(dtype)));
}

void Dispatch::add_fault_site(Part& part, const std::shared_ptr<const std::string>& origin) {
  std::byte* fault = stream_ ? stream_->fault() : nullptr;
  if (fault) regions_.push_back({fault, fault + sizeof(IndexFault), true});
  part.pointer(fault).word(stream_ ? stream_->add_fault_site(origin) : 0);
}

void Dispatch::launch(std::string_view file, const Part& kernel, int64_t blocks) {
  if (blocks == 0) return;
  const std::string type = kernel.type();
  const auto instance = [&] { return Instance{file, type, kernel.definitions(), kernel.words().size()}; };
  if (!stream_) {
    instances.push_back(instance());
    steps.push_back(type.substr(0, type.find('<')));
    return;
  }
  if (blocks > INT32_MAX || kernel.words().size() * sizeof(Word) > kParameterBytes) {
    fail(ErrorKind::Unsupported, "a CUDA kernel takes at most ", INT32_MAX, " blocks and ", kParameterBytes,
         " bytes of parameters, got ", blocks, " and ", kernel.words().size() * sizeof(Word));
  }
  void* function = gpu_.functions.find(type);
  if (!function) {
    gpu_.functions.load({instance()});
    function = gpu_.functions.find(type);
  }
  stream_->queue().launch(function, static_cast<unsigned>(blocks), kernel.words(), regions_);
}

void Dispatch::copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (stream_) return stream_->queue().copy(to, from, bytes);
  steps.emplace_back("memcpy");
}

Workspace Dispatch::workspace() {
  return [this](size_t bytes) { return scratch(bytes); };
}

bool Dispatch::call(const Gemm& gemm) {
  if (stream_) return stream_->queue().multiply(gemm, workspace());
  steps.emplace_back("cuBLASLt");
  return true;
}

bool Dispatch::call(const Convolution& convolution) {
  if (stream_) return stream_->queue().convolve(convolution, workspace());
  steps.emplace_back("cuDNN");
  return true;
}

void Kernel::run(const Launch& launch, runtime::Stream& stream) const {
  Dispatch dispatch(*gpu, settings, launch, &static_cast<Stream&>(stream));
  enqueue(launch, dispatch);
}

std::string Kernel::describe(const Launch& launch) const {
  Dispatch rehearsal(*gpu, settings, launch, nullptr);
  if (has_results(launch)) enqueue(launch, rehearsal);
  const auto& steps = rehearsal.steps;
  std::string text;
  for (size_t first = 0, end = 0; first < steps.size(); first = end) {
    while (end < steps.size() && steps[end] == steps[first]) ++end;
    text += cat(first ? ", " : "", steps[first], end - first > 1 ? cat(" x", end - first) : "");
  }
  return text;
}

bool has_results(const Launch& launch) {
  return std::any_of(launch.outputs.begin(), launch.outputs.end(),
                     [](const Argument& output) { return element_count(output.shape) > 0; });
}

}  // namespace sardonyx::cuda
