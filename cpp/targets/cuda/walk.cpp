#include "targets/cuda/walk.h"

#include <algorithm>
#include <numeric>

namespace sardonyx::cuda {
namespace {

// Below this a launch is all latency, so the plainest kernel serves, and fewer are compiled.
constexpr int64_t kWorthPacking = 1024;

constexpr std::string_view kAccessNames[] = {"Access::Strided", "Access::Packed", "Access::Broadcast",
                                             "Access::Counted", "Access::Staged"};

}  // namespace

Argument dense_argument(DType dtype, const Shape& shape, std::byte* data) {
  return {dtype, shape, dense_strides(shape), data};
}

Argument permuted(const Argument& argument, const std::vector<int>& axes) {
  Argument result{argument.dtype, {}, {}, argument.data, argument.is_index, argument.first};
  for (const int axis : axes) {
    result.shape.push_back(argument.shape[axis]);
    result.strides.push_back(argument.strides[axis]);
  }
  return result;
}

Argument narrowed(Argument argument, int axis, int64_t start, int64_t count) {
  const int64_t offset = start * argument.strides[axis];
  if (argument.is_index) {
    argument.first += offset;
  } else {
    argument.data += offset * size_of(argument.dtype);
  }
  argument.shape[axis] = count;
  return argument;
}

std::vector<int> axes_between(int first, int end) {
  std::vector<int> axes(end - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

bool is_dense(const Argument& argument) {
  return Tensor{argument.dtype, argument.shape, argument.strides}.is_dense();
}

bool is_aligned_and_dense(const Argument& argument) {
  return is_dense(argument) && reinterpret_cast<uintptr_t>(argument.data) % kWidestAccess == 0;
}

bool is_packed(const Argument& argument, int lanes) {
  const int64_t width = size_of(argument.dtype), alignment = std::min<int64_t>(lanes * width, kWidestAccess);
  auto bits = reinterpret_cast<intptr_t>(argument.data);
  for (size_t axis = 0; axis + 1 < argument.shape.size(); ++axis) {
    if (argument.shape[axis] > 1) bits |= argument.strides[axis] * width;
  }
  return argument.strides.back() == 1 && bits % alignment == 0;
}

Walk::Walk(std::vector<Argument> tensors) : tensors_(std::move(tensors)) {
  const Shape original = shape();
  size_t rank = 0;
  for (size_t axis = 0; axis < original.size(); ++axis) {
    if (original[axis] == 1) continue;
    const bool continues =
        rank > 0 && std::all_of(tensors_.begin(), tensors_.end(), [&](const Argument& tensor) {
          return tensor.strides[rank - 1] == tensor.strides[axis] * original[axis];
        });
    if (!continues) ++rank;
    for (Argument& tensor : tensors_) {
      tensor.shape[rank - 1] = (continues ? tensor.shape[rank - 1] : 1) * original[axis];
      tensor.strides[rank - 1] = tensor.strides[axis];
    }
  }
  for (Argument& tensor : tensors_) {
    tensor.shape.resize(rank);
    tensor.strides.resize(rank);
    if (rank == 0) tensor.shape = {1}, tensor.strides = {0};
  }
}

int Walk::full_lanes(int most) const {
  int widest = 1;
  for (const Argument& tensor : tensors_) {
    if (!tensor.is_index && tensor.strides.back() != 0) widest = std::max(widest, size_of(tensor.dtype));
  }
  return std::min(most, kWidestAccess / widest);
}

int Walk::lanes(int64_t length, int most) const {
  const int full = full_lanes(most);
  return fits(full) && length % full == 0 && element_count(shape()) >= kWorthPacking ? full : 1;
}

Access Walk::mode_of(size_t tensor, int lanes) const {
  const Argument& argument = tensors_[tensor];
  if (tensor == forced_.first) return forced_.second;
  if (argument.is_index) return Access::Counted;
  if (lanes == 1) return Access::Strided;
  if (argument.strides.back() == 0) return Access::Broadcast;
  return is_packed(argument, lanes) ? Access::Packed : Access::Strided;
}

Part Walk::part(std::string_view index_type, int lanes) const {
  Part part("Walk");
  part.argument(index_type).argument(std::ssize(shape())).argument(lanes);
  for (size_t i = 0; i < tensors_.size(); ++i) {
    part.argument(kAccessNames[static_cast<int>(mode_of(i, lanes))]);
    tensors_[i].is_index ? part.word(tensors_[i].first) : part.pointer(tensors_[i].data);
  }
  for (const int64_t size : shape()) part.extent(size);
  for (size_t axis = 0; axis < shape().size(); ++axis) {
    for (const Argument& tensor : tensors_) part.word(tensor.strides[axis]);
  }
  return part;
}

Part Walk::bound(const Expression& expression, std::string_view index_type, int lanes) const {
  return Part("Bound").argument(expression).field(part(index_type, lanes));
}

Walk epilogue_walk(const runtime::Launch& launch) {
  std::vector<Argument> tensors = launch.operands;
  tensors.push_back(launch.outputs[0]);
  return Walk(std::move(tensors));
}

}  // namespace sardonyx::cuda
