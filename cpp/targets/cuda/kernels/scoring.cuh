// What the attention kernels share: their tensors, and the way from a product to a score.
#pragma once

#include "targets/cuda/kernels/group.cuh"

namespace sardonyx::cuda::kernels {

// [batch, head, position, feature]
template <DType D>
struct Heads {
  const Stored<D>* data;
  Word strides[4];

  template <class Index>
  const Stored<D>* address(Index batch, Index head, Index position, Index feature) const {
    return data + (batch * Index(strides[0]) + head * Index(strides[1]) + position * Index(strides[2]) +
                   feature * Index(strides[3]));
  }
};

// A null bias, mask or sinks is none.
template <DType Bias, DType Mask>
struct Scoring {
  Heads<Bias> bias;
  Heads<Mask> mask;
  const float* scale;
  const float* sinks;
  Word sink_stride;
  double softcap;
  Word causal_offset;  // the number of keys, or more, if it is not causal
  Word zero_nan_rows;

  template <class Index>
  float score(float product, Index batch, Index head, Index row, Index column) const {
    if (column > row + Index(causal_offset)) return minus_infinity();
    float score = product * global(scale);
    if (const float cap = softcap; cap > 0) score = apply_scalar<ScalarOp::Tanh>(score / cap) * cap;
    if (bias.data) score = masked<Bias>(score, bias.address(batch, head, row, column));
    if (mask.data) score = masked<Mask>(score, mask.address(batch, head, row, column));
    return score;
  }

  template <DType D>
  static float masked(float score, const Stored<D>* address) {
    const auto element = widen_element<D>(global(address));
    return D != DType::Bool ? score + element : element ? score : minus_infinity();
  }

  template <class Index>
  float sink(Index head) const {
    return sinks ? global(sinks + head * Index(sink_stride)) : minus_infinity();
  }

  // A zeroed row still has the NaNs of its values.
  float result(float sum, float total, bool has_keys) const {
    return !has_keys || (zero_nan_rows && !(total > 0)) ? sum - sum : sum / total;
  }
};

inline float weight_of(float score, float largest) {
  return apply_scalar<ScalarOp::Exp>(score - (largest == minus_infinity() ? 0 : largest));
}

// A NaN weight reaches its row through the total. The sums keep only the values'.
inline float or_zero(float weight) { return weight >= 0 ? weight : 0; }

}  // namespace sardonyx::cuda::kernels
