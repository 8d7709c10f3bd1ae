// Pool and Conv.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "ir/layout.h"
#include "ir/primitives.h"
#include "targets/cuda/primitives/map.h"
#include "targets/cuda/primitives/product.h"
#include "targets/cuda/primitives/reduce.h"
#include "targets/cuda/stream.h"

namespace sardonyx::cuda {
namespace {

// With fewer filters in a group, a thread for each result beats a tile.
constexpr int64_t kWorthTiles = 8;

struct Sliding {
  std::span<const int64_t> kernel, strides, dilations;
};

// Call it before anything else asks for the index type: windows may reach far outside the image.
Part windows_part(const Launch& launch, Dispatch& dispatch, const Sliding& sliding) {
  const Argument& x = launch.inputs[0];
  Part axes("Axis");
  for (size_t i = 0; i < sliding.kernel.size(); ++i) {
    const int64_t positions = launch.outputs[0].shape[i + 1], pad = launch.sizes[i];
    const auto real = [](int64_t number) { return std::abs(static_cast<double>(number)); };
    const double reach = real(positions) * real(sliding.strides[i]) +
                         real(sliding.kernel[i]) * real(sliding.dilations[i]) + real(pad);
    dispatch.expect(reach * std::max(1.0, real(x.strides[i + 1])) * real(std::ssize(sliding.kernel)));
    axes.extent(positions)
        .extent(sliding.kernel[i])
        .words({x.shape[i + 1], x.strides[i + 1], sliding.strides[i], sliding.dilations[i], pad});
  }
  const int64_t taps = element_count(sliding.kernel);
  dispatch.expect(static_cast<double>(taps));
  Part part("Windows");
  part.argument(x.dtype).argument(dispatch.index_type()).argument(std::ssize(sliding.kernel));
  return part.pointer(x.data).words({x.strides.front(), x.strides.back(), taps}).fields_of(axes);
}

class PoolKernel final : public Kernel {
 public:
  explicit PoolKernel(const ir::Node& node)
      : pool_(*node.as<ir::Pool>()),
        fold_(pool_.op, node.inputs[0].dtype()),
        epilogue_(epilogue_of(node.program, node.outputs[0].dtype())) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument& x = launch.inputs[0];
    const Part windows = windows_part(launch, dispatch, {pool_.kernel, pool_.strides, pool_.dilations});
    const Walk out = epilogue_walk(launch);
    const int64_t channels = x.shape.back(), count = element_count(launch.outputs[0].shape);
    int lanes = out.lanes(channels, kMostFoldedLanes);
    if (!is_packed(x, lanes)) lanes = 1;
    Part kernel("Pool");
    kernel.argument(fold_.type)
        .field(windows)
        .field(out.bound(epilogue_, dispatch.index_type(), lanes))
        .words({count, fold_.identity})
        .extent(channels);
    dispatch.launch_threads("window.cu", kernel, count / lanes);
  }

 private:
  const ir::Pool& pool_;
  Fold fold_;
  const Expression& epilogue_;
};

class ConvKernel final : public Kernel {
 public:
  explicit ConvKernel(const ir::Node& node)
      : node_(node),
        conv_(*node.as<ir::Conv>()),
        epilogue_(epilogue_of(node.program, node.outputs[0].dtype())),
        separate_(node, node.inputs[0].dtype(), /*accumulates=*/true) {}

  // Constant weights are put in channels-last order once.
  void upload(Stream& stream) override {
    const ir::Value view = node_.inputs[1];
    const auto& source = view.storage().constant;
    if (!source || !ir::is_static(view)) return;
    const Shape shape = ir::hints(view.shape()), strides = ir::hints(view.strides());
    const auto name = cat(gpu->device, " dense ", view.dtype(), shape, strides, view.offset());
    weights_ = source->derived<Buffer>(name, [&] {
      const Tensor whole = source->tensor();
      const Tensor from{view.dtype(), shape, strides,
                        whole.data + view.offset().hint() * size_of(view.dtype()), whole.buffer};
      auto buffer = stream.allocate(from.bytes());
      stream.copy(from, Tensor::over(buffer, from.dtype, shape));
      stream.synchronize();  // another plan may find them at once
      return buffer;
    });
  }
  bool holds_input(size_t index) const override { return index == 1 && weights_; }

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &given = launch.inputs[1], &result = launch.outputs[0];
    const Argument weights =
        weights_ ? dense_argument(given.dtype, given.shape, weights_->data) : densely(dispatch, given);
    dispatch.allow(weights, false);
    const Sliding sliding{std::span(weights.shape).subspan(1, conv_.strides.size()), conv_.strides,
                          conv_.dilations};
    const Part windows = windows_part(launch, dispatch, sliding);
    const int64_t filters = weights.shape[0], group_filters = filters / conv_.groups,
                  count = element_count(result.shape);
    const int64_t group_channels = weights.shape.back(), depth = element_count(weights.shape) / filters;

    if (group_filters < kWorthTiles || depth == 0) {
      Part kernel("Convolve");
      kernel.field(windows)
          .argument(weights.dtype)
          .field(epilogue_walk(launch).bound(epilogue_, dispatch.index_type()));
      kernel.pointer(weights.data).words({count, group_channels}).extent(filters).extent(group_filters);
      return dispatch.launch_threads("window.cu", kernel, count);
    }
    const ProductShape shape{conv_.groups, count / filters, group_filters, depth, group_filters, filters};
    if (shape.is_worth_a_library() && enqueue_library(launch, dispatch, weights, sliding)) return;
    const Argument groups{weights.dtype, {conv_.groups}, {group_filters * depth}, weights.data};
    enqueue_product(dispatch, "window.cu", Part("Patches").field(windows).extent(group_channels),
                    matrices_part(dispatch, groups, depth, 1), shape, epilogue_, launch);
  }

 private:
  // cuDNN stores its inputs' dtype, pads both sides alike, and counts in 32 bits. One spatial axis is a
  // height of 1.
  bool enqueue_library(const Launch& launch, Dispatch& dispatch, const Argument& weights,
                       const Sliding& sliding) const {
    const Argument &x = launch.inputs[0], &result = launch.outputs[0];
    const size_t rank = sliding.kernel.size();
    if (rank > 2 || !libraries_take(x.dtype, weights.dtype) || separate_.dtype() != x.dtype ||
        dispatch.is_wide() || element_count(x.shape) == 0)
      return false;
    const auto pair = [&](const int64_t* values, int absent) {
      return Convolution::Pair{rank == 2 ? static_cast<int>(values[0]) : absent,
                               static_cast<int>(values[rank - 1])};
    };
    Convolution call{x.dtype,
                     static_cast<int>(x.shape[0]),
                     static_cast<int>(x.shape.back()),
                     static_cast<int>(weights.shape[0]),
                     static_cast<int>(conv_.groups),
                     pair(&x.shape[1], 1),
                     pair(sliding.kernel.data(), 1),
                     pair(&result.shape[1], 1),
                     pair(launch.sizes.data(), 0),
                     pair(sliding.strides.data(), 1),
                     pair(sliding.dilations.data(), 1)};
    for (const int axis : {0, 1}) {
      const int room =
          call.size[axis] + 2 * call.pads[axis] - (call.kernel[axis] - 1) * call.dilations[axis] - 1;
      if (call.pads[axis] < 0 || room < 0 || room / call.strides[axis] + 1 != call.positions[axis])
        return false;
    }
    if (!dispatch.has_library(Library::Dnn)) return false;
    const Argument sums = separate_.intermediate(launch, dispatch);
    call.x = densely(dispatch, x).data;
    call.weights = weights.data;
    call.result = sums.data;
    call.accumulates = separate_.starts_with_bias();
    if (!dispatch.call(call)) return false;
    separate_.finish(launch, dispatch, sums);
    return true;
  }

  const ir::Node& node_;
  const ir::Conv& conv_;
  const Expression& epilogue_;
  SeparateEpilogue separate_;
  std::shared_ptr<Buffer> weights_;
};

const Registration pool(typeid(ir::Pool), make_kernel<PoolKernel>);
const Registration conv(typeid(ir::Conv), make_kernel<ConvKernel>);

}  // namespace
}  // namespace sardonyx::cuda
