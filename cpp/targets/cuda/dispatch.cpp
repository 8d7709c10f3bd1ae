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

// A library's workspace depends on its own choice of algorithm, and so cannot be planned.
template <class Problem>
bool call_library(Stream& stream, bool (Queue::*call)(const Problem&, const Workspace&),
                  const Problem& problem) {
  std::shared_ptr<Buffer> workspace;
  return (stream.queue().*call)(problem,
                                [&](size_t bytes) { return (workspace = stream.allocate(bytes))->data; });
}

}  // namespace

Settings Settings::from_environment() {
  return {!is_set_to("SARDONYX_CUDA_LIBRARIES", "0"), is_set_to("SARDONYX_CUDA_INDEX_BITS", "64")};
}

Dispatch::Dispatch(Gpu& gpu, Settings settings, const Launch& launch, Stream* stream,
                   std::span<std::byte> arena)
    : gpu_(gpu), settings_(settings), stream_(stream), arena_(arena), wide_(settings.wide_indices) {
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
  const size_t offset =
      std::exchange(scratch_bytes, scratch_bytes + divide_up(bytes, kAlignment) * kAlignment);
  if (!stream_) return reinterpret_cast<std::byte*>(kAlignedAddress);
  if (scratch_bytes > arena_.size()) recording.reset();
  std::byte* data = scratch_bytes <= arena_.size() ? arena_.data() + offset
                                                   : scratch_.emplace_back(stream_->allocate(bytes))->data;
  regions_.push_back({data, data + bytes, true});
  return data;
}

Argument Dispatch::scratch(DType dtype, const Shape& shape) {
  return dense_argument(dtype, shape, scratch(element_count(shape) * size_of(dtype)));
}

void Dispatch::add_fault_site(Part& part, const std::shared_ptr<const std::string>& origin) {
  std::byte* fault = stream_ ? stream_->fault() : nullptr;
  if (fault) regions_.push_back({fault, fault + sizeof(IndexFault), true});
  const int64_t site = stream_ ? stream_->add_fault_site(origin) : 0;
  if (stream_)
    queue([=](Stream& stream) { return stream.fault() == fault && stream.add_fault_site(origin) == site; });
  part.pointer(fault).word(site);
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
  queue([function, blocks, words = kernel.words(), regions = regions_](Stream& stream) {
    stream.queue().launch(function, static_cast<unsigned>(blocks), words, regions);
    return true;
  });
}

void Dispatch::copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (!stream_) return void(steps.emplace_back("memcpy"));
  queue([=](Stream& stream) {
    stream.queue().copy(to, from, bytes);
    return true;
  });
}

bool Dispatch::queue(Replay work) {
  const bool is_queued = work(*stream_);
  if (is_queued && recording) recording->push_back(std::move(work));
  return is_queued;
}

bool Dispatch::call(Gemm gemm) {
  gemm.in_tf32 = settings_.allows_tf32 && gemm.dtype == DType::Float32;
  if (stream_) return queue([=](Stream& stream) { return call_library(stream, &Queue::multiply, gemm); });
  steps.emplace_back(gemm.in_tf32 ? "cuBLASLt with TF32" : "cuBLASLt");
  return true;
}

bool Dispatch::call(Convolution convolution) {
  convolution.in_tf32 = settings_.allows_tf32 && convolution.dtype == DType::Float32;
  if (stream_)
    return queue([=](Stream& stream) { return call_library(stream, &Queue::convolve, convolution); });
  steps.emplace_back(convolution.in_tf32 ? "cuDNN with TF32" : "cuDNN");
  return true;
}

Dispatch rehearse(const Kernel& kernel, Launch launch) {
  for (std::vector<Argument>* arguments : {&launch.inputs, &launch.outputs, &launch.operands}) {
    for (Argument& argument : *arguments) {
      if (argument.dtype != DType::Undefined)
        argument.data =
            reinterpret_cast<std::byte*>(kAlignedAddress + argument.first * size_of(argument.dtype));
    }
  }
  Dispatch rehearsal(*kernel.gpu, kernel.settings, launch, nullptr);
  const auto has_elements = [](const Argument& output) { return element_count(output.shape) > 0; };
  if (std::ranges::any_of(launch.outputs, has_elements)) kernel.enqueue(launch, rehearsal);
  return rehearsal;
}

}  // namespace sardonyx::cuda
