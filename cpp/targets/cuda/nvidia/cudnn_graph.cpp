#include "targets/cuda/nvidia/cudnn_graph.h"

#include <algorithm>
#include <bit>
#include <cmath>

#ifdef SARDONYX_HAS_CUDNN

namespace sardonyx::cuda {
namespace {

constexpr int64_t kFirstVirtualId = 100;

cudnnDataType_t cudnn_type(DType dtype) {
  switch (dtype) {
    case DType::Float16: return CUDNN_DATA_HALF;
    case DType::BFloat16: return CUDNN_DATA_BFLOAT16;
    case DType::Float64: return CUDNN_DATA_DOUBLE;
    case DType::Int32: return CUDNN_DATA_INT32;
    case DType::Bool: return CUDNN_DATA_BOOLEAN;
    default: return CUDNN_DATA_FLOAT;
  }
}

Layout with_axes(const Layout& layout, std::initializer_list<int> axes) {
  Layout moved{layout.dtype, {}, {}, layout.alignment};
  for (const int axis : axes) {
    moved.shape.push_back(layout.shape[axis]);
    moved.strides.push_back(layout.strides[axis]);
  }
  return moved;
}

// Its engines know a graph by the order of its operations, so each function here keeps to a documented one.
class GraphBuilder {
 public:
  explicit GraphBuilder(const Problem& problem)
      : problem_(problem), sums_(compute_type(problem.tensors[Problem::kLeft].dtype)) {}

  OperationGraph build() && {
    if (problem_.operation == Operation::Attention) {
      attend();
    } else {
      sum_and_finish();
    }
    return std::move(graph_);
  }

 private:
  enum class Kind : uint8_t { InMemory, Virtual, ByValue };

  static Described tensor(const Layout& layout, int64_t id, Kind kind) {
    return Described(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(layout.dtype))
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, layout.shape)
        .set(CUDNN_ATTR_TENSOR_STRIDES, layout.strides)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Shape{id})
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Shape{layout.alignment})
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, kind == Kind::Virtual)
        .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, kind == Kind::ByValue)
        .finalize();
  }

  // An image's sizes are given channels first, whatever its strides.
  Layout in_order(const Layout& layout) const {
    return problem_.operation == Operation::Convolution ? with_axes(layout, {0, 3, 1, 2}) : layout;
  }
  Described given(Problem::Role role, const Layout& layout) const {
    return tensor(in_order(layout), role + 1, Kind::InMemory);
  }
  Described given(Problem::Role role) const { return given(role, problem_.tensors[role]); }
  Described between(DType dtype, const Shape& shape) {
    return tensor(in_order({dtype, shape, dense_strides(shape), 16}), next_id_++, Kind::Virtual);
  }
  Described scalar(float value) {
    graph_.scalars.push_back(value);
    return tensor({DType::Float32, {1, 1, 1, 1}, {1, 1, 1, 1}, 16},
                  kFirstScalarId + std::ssize(graph_.scalars) - 1, Kind::ByValue);
  }

  Described append(Described operation, Described result) {
    graph_.operations.push_back(operation.finalize());
    return result;
  }

  Described function(cudnnPointwiseMode_t mode, DType precision) const {
    return Described(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
        .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, cudnn_type(precision));
  }

  Described apply(Described how, const std::vector<Described>& arguments, const Described& result) {
    constexpr cudnnBackendAttributeName_t kArguments[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                                          CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                                          CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    Described operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, how.finalize())
        .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result);
    for (size_t i = 0; i < arguments.size(); ++i) operation.set(kArguments[i], arguments[i]);
    return append(operation, result);
  }
  Described apply(cudnnPointwiseMode_t mode, const std::vector<Described>& arguments,
                  const Described& result) {
    return apply(function(mode, sums_), arguments, result);
  }

  Described reduce(cudnnReduceTensorOp_t op, const Described& x, const Described& result) {
    Described how(CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    how.set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, op)
        .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(sums_));
    return append(Described(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                      .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, how.finalize())
                      .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x)
                      .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result),
                  result);
  }

  Described multiply(const Described& a, const Described& b, const Described& result) {
    Described how(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    how.set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(sums_));
    return append(Described(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                      .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, how.finalize())
                      .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a)
                      .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b)
                      .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result),
                  result);
  }

  Described convolve(const Described& x, const Described& weights, const Described& result) {
    Described how(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    how.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, cudnn_type(sums_))
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Shape{2})
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, problem_.pads_before)
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, problem_.pads_after)
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, problem_.strides)
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, problem_.dilations);
    Described operation(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, how.finalize())
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, weights)
        .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, result);
    for (const auto& [name, factor] : {std::pair{CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 1.0},
                                       {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 0.0}}) {
      sums_ == DType::Float64 ? operation.set(name, CUDNN_TYPE_DOUBLE, factor)
                              : operation.set(name, CUDNN_TYPE_FLOAT, static_cast<float>(factor));
    }
    return append(operation, result);
  }

  // The residual comes before the bias: that is the order for which kernels are ready.
  void sum_and_finish() {
    const auto& tensors = problem_.tensors;
    const Shape& shape = tensors[Problem::kResult].shape;
    int steps_left = bool(tensors[Problem::kResidual]) + bool(tensors[Problem::kBias]) +
                     (problem_.activation != Activation::None);
    const auto next = [&] { return steps_left-- > 0 ? between(sums_, shape) : given(Problem::kResult); };
    Described y = problem_.operation == Operation::Product
                      ? multiply(given(Problem::kLeft), given(Problem::kRight), next())
                      : convolve(given(Problem::kLeft), given(Problem::kRight), next());
    if (tensors[Problem::kResidual]) y = apply(CUDNN_POINTWISE_ADD, {y, given(Problem::kResidual)}, next());
    if (Layout bias = tensors[Problem::kBias]) {
      bias.shape.insert(bias.shape.begin(), shape.size() - 1, 1);
      bias.strides = dense_strides(bias.shape);
      y = apply(CUDNN_POINTWISE_ADD, {y, given(Problem::kBias, bias)}, next());
    }
    if (problem_.activation == Activation::Gelu) apply(CUDNN_POINTWISE_GELU_FWD, {y}, next());
    if (problem_.activation == Activation::Relu) {
      apply(function(CUDNN_POINTWISE_RELU_FWD, sums_)
                .set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN),
            {y}, next());
    }
  }

  void attend() {
    const Layout &query = problem_.tensors[Problem::kLeft], &key = problem_.tensors[Problem::kRight];
    const auto matrix = [&](DType dtype = DType::Float32) {
      return between(dtype, {query.shape[0], query.shape[1], query.shape[2], key.shape[2]});
    };
    const auto column = [&] {
      return between(DType::Float32, {query.shape[0], query.shape[1], query.shape[2], 1});
    };
    Described scores =
        multiply(given(Problem::kLeft), given(Problem::kRight, with_axes(key, {0, 1, 3, 2})), matrix());
    scores =
        apply(CUDNN_POINTWISE_MUL, {scores, scalar(std::bit_cast<float>(problem_.scale_bits))}, matrix());
    if (problem_.tensors[Problem::kBias])
      scores = apply(CUDNN_POINTWISE_ADD, {scores, given(Problem::kBias)}, matrix());
    if (problem_.is_causal) {
      const auto positions = [&](int64_t axis) {
        return apply(
            function(CUDNN_POINTWISE_GEN_INDEX, DType::Int32).set(CUDNN_ATTR_POINTWISE_AXIS, Shape{axis}),
            {scores}, matrix(DType::Int32));
      };
      const Described is_seen = apply(function(CUDNN_POINTWISE_CMP_GE, DType::Bool),
                                      {positions(2), positions(3)}, matrix(DType::Bool));
      scores = apply(CUDNN_POINTWISE_BINARY_SELECT, {scores, scalar(-INFINITY), is_seen}, matrix());
    }
    const Described largest = reduce(CUDNN_REDUCE_TENSOR_MAX, scores, column());
    const Described shifted = apply(CUDNN_POINTWISE_SUB, {scores, largest}, matrix());
    const Described weights = apply(CUDNN_POINTWISE_EXP, {shifted}, matrix());
    const Described total = reduce(CUDNN_REDUCE_TENSOR_ADD, weights, column());
    // Nothing reads the log of the total, but without it the softmax is not recognised.
    apply(CUDNN_POINTWISE_ADD, {largest, apply(CUDNN_POINTWISE_LOG, {total}, column())}, column());
    multiply(apply(CUDNN_POINTWISE_DIV, {weights, total}, matrix(query.dtype)), given(Problem::kValues),
             given(Problem::kResult));
  }

  const Problem& problem_;
  DType sums_;
  OperationGraph graph_;
  int64_t next_id_ = kFirstVirtualId;
};

}  // namespace

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    fail(ErrorKind::Target, "cuDNN failed with ", loaded<Cudnn>().cudnnGetErrorString(status));
}

Described::Described(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t made = nullptr;
  check(loaded<Cudnn>().cudnnBackendCreateDescriptor(type, &made));
  descriptor_ = {made, loaded<Cudnn>().cudnnBackendDestroyDescriptor};
}

Described& Described::set(cudnnBackendAttributeName_t name, std::span<const Described> parts) {
  std::vector<cudnnBackendDescriptor_t> handles;
  for (const Described& part : parts) {
    handles.push_back(part.get());
    keep(part);
  }
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles.data(), handles.size());
}

// The owner goes first, so that it is destroyed before its part.
void Described::keep(const Described& part) {
  descriptor_ = {get(), [owner = descriptor_, kept = part.descriptor_](void*) mutable {
                   owner.reset();
                   kept.reset();
                 }};
}

Described& Described::finalize() {
  check(loaded<Cudnn>().cudnnBackendFinalize(get()));
  return *this;
}

std::vector<Described> Described::parts(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                        size_t most) const {
  std::vector<Described> parts;
  std::vector<cudnnBackendDescriptor_t> handles;
  for (size_t i = 0; i < most; ++i) {
    parts.emplace_back(type).keep(*this);
    handles.push_back(parts.back().get());
  }
  const int64_t count = read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles.data(), most);
  parts.erase(parts.begin() + std::min(count, std::ssize(parts)), parts.end());
  return parts;
}

OperationGraph operations_of(const Problem& problem) { return GraphBuilder(problem).build(); }

}  // namespace sardonyx::cuda

#endif
