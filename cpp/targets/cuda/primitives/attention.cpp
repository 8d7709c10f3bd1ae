// Attention.
#include "ir/fused/attention.h"

#include <algorithm>

#include "targets/cuda/dispatch.h"

namespace sardonyx::cuda {
namespace {

// One query, as in decoding, would leave a tile idle; its decomposition is two products with a vector. The
// tiles of float64 would not fit in shared memory.
bool suits_tiles(const ir::Primitive& primitive, const ir::Values& inputs) {
  const bool is_plain = static_cast<const ir::Attention&>(primitive).softcap <= 0 &&
                        !inputs[ir::Attention::kBias] && !inputs[ir::Attention::kSinks];
  return is_plain && compute_type(inputs[0].dtype()) == DType::Float32 && inputs[0].dim(2) > 1;
}

class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const ir::Node& node)
      : zero_nan_rows_(node.as<ir::Attention>()->zero_nan_rows),
        epilogue_(epilogue_of(node.program, node.outputs[0].dtype())) {}

  void enqueue(const Launch& launch, Dispatch& dispatch) const override {
    const Argument &query = launch.inputs[0], &key = launch.inputs[1], &value = launch.inputs[2];
    const Argument& given = launch.inputs[ir::Attention::kMask];
    const Argument mask = given.dtype != DType::Undefined ? given : Argument{DType::Bool, {}, {0, 0, 0, 0}};
    const int64_t heads = query.shape[1], queries = query.shape[2], keys = key.shape[2],
                  features = value.shape[3];
    const int slabs = features > kProductTile ? 2 : 1;
    const int64_t query_tiles = divide_up(queries, kProductTile),
                  feature_blocks = divide_up(features, slabs * kProductTile);
    const int64_t causal_offset = launch.sizes.empty() ? keys : std::clamp(launch.sizes[0], -queries, keys);

    Part kernel("Attend");
    for (const Argument* tensor : {&query, &key, &value, &mask}) {
      kernel.argument(tensor->dtype).pointer(tensor->data);
      for (const int64_t stride : tensor->strides) kernel.word(stride);
    }
    const Walk out = epilogue_walk(launch);
    kernel.argument(slabs)
        .pointer(launch.inputs[3].data)
        .field(out.bound(epilogue_, dispatch.index_type(), out.lanes(features, kSquare)))
        .words({queries, keys, query.shape[3], features, causal_offset, zero_nan_rows_});
    for (const int64_t size : {heads, heads / key.shape[1], query_tiles, feature_blocks}) kernel.extent(size);
    dispatch.launch("attention.cu", kernel, query.shape[0] * heads * query_tiles * feature_blocks);
  }

 private:
  bool zero_nan_rows_;
  const Expression& epilogue_;
};

const Registration attention_kernel(typeid(ir::Attention), make_kernel<AttentionKernel>, suits_tiles);

}  // namespace
}  // namespace sardonyx::cuda
