// Pool and Conv.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "ir/primitives.h"
#include "targets/cuda/primitives/constants.h"
#include "targets/cuda/primitives/map.h"
#include "targets/cuda/primitives/product.h"
#include "targets/cuda/primitives/reduce.h"

namespace sardonyx::cuda {
namespace {

// With fewer filters in a group, a thread for each result beats a tile.
constexpr int64_t kWorthTiles = 8;

struct Sliding {
  std::span<const int64_t> kernel, strides, dilations;
};

// Call it before anything else asks for the index type: windows may reach far outside the image.
Part windows_part(const Launch& launch, Dispatch& dispatch, const Sliding& sliding, int padding = 0) {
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
  return part.pointer(x.data).words({x.strides.front(), x.strides.back(), taps, padding}).fields_of(axes);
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
        library_(node, node.inputs[0].dtype()) {}

  // Constant weights are put in channels-last order once.
  void upload(Stream& stream) override {
    if (const auto view = ConstantView::of(node_.inputs[1], node_.inputs[1].rank()))
      weights_ = view->upload(stream);
    library_.upload(stream);
  }
  bool holds_input(size_t index) const override { return index == 1 && weights_; }

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &given = launch.inputs[1], &result = launch.outputs[0];
    const Argument weights =
        weights_ ? held_argument(dispatch, *weights_, given.dtype, given.shape) : densely(dispatch, given);
    const Sliding sliding{std::span(weights.shape).subspan(1, conv_.strides.size()), conv_.strides,
                          conv_.dilations};
    const Part windows = windows_part(launch, dispatch, sliding, conv_.padding);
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
  // cuDNN counts in 32 bits. One spatial axis is a height of 1.
  bool enqueue_library(const Launch& launch, Dispatch& dispatch, const Argument& weights,
                       const Sliding& sliding) const {
    const Argument &x = launch.inputs[0], &result = launch.outputs[0];
    const size_t rank = sliding.kernel.size();
    if (rank > 2 || x.dtype != weights.dtype || !is_float(x.dtype) || size_of(x.dtype) < 2 ||
        dispatch.is_wide() || element_count(x.shape) == 0)
      return false;
    Call call{{.library = Library::Dnn,
               .operation = Operation::Convolution,
               .in_tf32 = settings.allows_tf32 && x.dtype == DType::Float32}};
    Problem& problem = call.problem;
    if (rank == 1) problem.pads_before = problem.pads_after = {0}, problem.strides = problem.dilations = {1};
    for (size_t i = 0; i < rank; ++i) {
      const int64_t before = launch.sizes[i], stride = sliding.strides[i];
      const int64_t reach =
          (result.shape[i + 1] - 1) * stride + (sliding.kernel[i] - 1) * sliding.dilations[i] + 1;
      // Of the pads that give so many positions, the one nearest to the other side's: more engines take that.
      const int64_t least = reach - before - x.shape[i + 1],
                    after = std::clamp(before, least, least + stride - 1);
      if (before < 0 || after < 0) return false;
      problem.pads_before.push_back(before);
      problem.pads_after.push_back(after);
      problem.strides.push_back(stride);
      problem.dilations.push_back(sliding.dilations[i]);
    }
    const auto as_image = [&](Shape shape) {
      if (rank == 1) shape.insert(shape.begin() + 1, 1);
      return shape;
    };
    return dispatch.attempt([&] {
      call.set(Problem::kLeft, dense_argument(x.dtype, as_image(x.shape), densely(dispatch, x).data));
      call.set(Problem::kRight, dense_argument(x.dtype, as_image(weights.shape), weights.data));
      return library_.enqueue(launch, dispatch, call, as_image(result.shape));
    });
  }

  const ir::Node& node_;
  const ir::Conv& conv_;
  const Expression& epilogue_;
  LibraryEpilogue library_;
  std::shared_ptr<Buffer> weights_;
};

const Registration pool(typeid(ir::Pool), make_kernel<PoolKernel>);
const Registration conv(typeid(ir::Conv), make_kernel<ConvKernel>);

}  // namespace
}  // namespace sardonyx::cuda
